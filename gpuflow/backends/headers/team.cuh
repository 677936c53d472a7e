// A team is the threads that work on one matrix: a part of a warp, or else a whole block. They talk
// only through the team's own stretch of shared memory.
//
// Macros: TEAM, its size, which is a power of two up to 32 or a multiple of 32.

#include "complex.cuh"
#include "memory.cuh"

constexpr int WARPS = THREADS / WARP;

__device__ inline int team_lane() { return threadIdx.x % TEAM; }

__device__ inline long long team_number() {
  return blockIdx.x * (long long)(THREADS / TEAM) + threadIdx.x / TEAM;
}

template <class Layout>
constexpr int TEAM_BYTES = (sizeof(Layout) + 15) / 16 * 16;

template <class Layout>
__device__ inline Layout& team_memory() {
  return *reinterpret_cast<Layout*>(block_memory + threadIdx.x / TEAM * (TEAM_BYTES<Layout> / 16));
}

template <class Layout, long long WORKSPACE_BYTES = 0>
constexpr MemoryNeeds TEAM_NEEDS{THREADS / TEAM * TEAM_BYTES<Layout>, WORKSPACE_BYTES};

// The lanes of this warp that are in this team.
__device__ inline unsigned team_mask() {
  return TEAM >= 32 ? ~0u : ((1u << TEAM % 32) - 1) << (threadIdx.x / TEAM * TEAM);
}

__device__ inline void team_sync() {
#if TEAM >= 32
  __syncthreads();
#else
  __syncwarp(team_mask());
#endif
}

// The same number from the lane whose index differs in these bits.
__device__ inline double exchanged(double x, int bits) { return __shfl_xor_sync(team_mask(), x, bits); }
__device__ inline Complex exchanged(Complex z, int bits) {
  return {exchanged(z.re, bits), exchanged(z.im, bits)};
}

// Over each GROUP neighbouring lanes of a warp.
template <int GROUP, class T>
__device__ inline T lanes_sum(T value) {
#pragma unroll
  for (int bits = GROUP / 2; bits; bits /= 2) value = value + exchanged(value, bits);
  return value;
}

// Every lane gets the same bits. It is a barrier too.
__device__ inline double team_sum(double value, double (&scratch)[WARPS]) {
  value = lanes_sum<TEAM < 32 ? TEAM : 32>(value);
  if (WARPS > 1) {
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
    team_sync();
    value = 0;
    for (int k = 0; k < WARPS; ++k) value += scratch[k];
  }
  team_sync();
  return value;
}

// The largest `value` in the first COUNT lanes.
template <int COUNT>
__device__ inline double team_largest(double value, double (&scratch)[COUNT]) {
  if (team_lane() < COUNT) scratch[team_lane()] = value;
  team_sync();
  double largest = scratch[0];
  for (int k = 1; k < COUNT; ++k) largest = fmax(largest, scratch[k]);
  team_sync();
  return largest;
}
