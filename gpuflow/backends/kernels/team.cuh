// A team is the threads that work on one matrix: a part of a warp, or else a whole block. They talk
// only through the team's own stretch of shared memory.
//
// Macros: TEAM, its size, which is a power of two up to 32 or a multiple of 32; TEAM_BYTES.

constexpr int BLOCK = TEAM > 32 ? TEAM : 32;

extern __shared__ double2 block_memory[];

__device__ inline int team_lane() { return threadIdx.x % TEAM; }

__device__ inline long long team_number() {
  return blockIdx.x * (long long)(BLOCK / TEAM) + threadIdx.x / TEAM;
}

template <class Layout>
__device__ inline Layout& team_memory() {
  static_assert(sizeof(Layout) <= TEAM_BYTES && TEAM_BYTES % sizeof(double2) == 0);
  return *reinterpret_cast<Layout*>(block_memory + threadIdx.x / TEAM * (TEAM_BYTES / 16));
}

__device__ inline void team_sync() {
#if TEAM >= 32
  __syncthreads();
#else
  __syncwarp(((1u << TEAM) - 1) << (threadIdx.x / TEAM * TEAM));
#endif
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
