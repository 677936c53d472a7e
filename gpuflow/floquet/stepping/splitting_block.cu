// Splitting steps for links that are Kronecker products of small factors, for N <= 2048.
//
// One block owns BLOCK_COLUMNS columns of one slice, in shared memory, from the first step to the
// last. For the phases a thread owns whole levels. For a factor of size F it owns fibres: the F
// entries of a column that differ only in that factor's index. Warps have no role of their own.
// A link is its factors, row-major, one after another.
//
// More macros: BLOCK_COLUMNS, a power of two, and FACTOR_SIZES, separated by commas.

#include "splitting.cuh"

constexpr int BLOCKS_PER_SLICE = (COLUMNS + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
constexpr int ENTRIES = N * BLOCK_COLUMNS;
constexpr int LEVELS_PER_THREAD = (N + THREADS - 1) / THREADS;

template <int... Sizes>
constexpr int link_entries = (... + (Sizes * Sizes));

// Applies the factors, the slowest index first, to runs of `Span` entries.
template <int Span, int Size, int... Later>
__device__ inline void apply_factors(double2* x, const LinkEntry* __restrict__ factor) {
  constexpr int STRIDE = Span / Size;
  __syncthreads();
  for (unsigned fibre = threadIdx.x; fibre < ENTRIES / Size; fibre += THREADS) {
    double2* first = x + fibre / STRIDE * Span + fibre % STRIDE;
    double2 old[Size];
#pragma unroll
    for (int j = 0; j < Size; ++j) old[j] = first[j * STRIDE];
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      double2 sum = {};
#pragma unroll
      for (int j = 0; j < Size; ++j) add_product(sum, factor[i * Size + j], old[j]);
      first[i * STRIDE] = sum;
    }
  }
  if constexpr (sizeof...(Later) > 0) apply_factors<STRIDE, Later...>(x, factor + Size * Size);
}

struct BlockColumns {
  double2* x;                         // shared, [N][BLOCK_COLUMNS]
  double pending[LEVELS_PER_THREAD];  // angles not yet applied, in half turns
  const double* levels;
  const LinkEntry* links;

  __device__ void gather(int part, double weight, const double* f) {
#pragma unroll
    for (int k = 0; k < LEVELS_PER_THREAD; ++k)
      pending[k] += weight * part_level(part, min((int)threadIdx.x + k * THREADS, N - 1), levels, f);
  }

  __device__ void turn() {
    __syncthreads();
#pragma unroll
    for (int k = 0; k < LEVELS_PER_THREAD; ++k) {
      const unsigned level = threadIdx.x + k * THREADS;
      const double2 phase = phase_of(pending[k]);
      pending[k] = 0;
      if (level >= N) continue;
      // Neighbouring threads start in different columns, and so in different banks.
      const unsigned skew = level * BLOCK_COLUMNS / 8;
#pragma unroll
      for (int c = 0; c < BLOCK_COLUMNS; ++c) {
        double2& z = x[level * BLOCK_COLUMNS + (c + skew) % BLOCK_COLUMNS];
        z = times(phase, z);
      }
    }
  }

  __device__ void cross(int hop) {
    apply_factors<ENTRIES, FACTOR_SIZES>(x, links + hop * link_entries<FACTOR_SIZES>);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) advance(ADVANCE_ARGUMENTS) {
  __shared__ double2 x[ENTRIES];
  __shared__ double drives[STAGES][DRIVES];

  const long long slice = blockIdx.x / BLOCKS_PER_SLICE;
  const int first_column = blockIdx.x % BLOCKS_PER_SLICE * BLOCK_COLUMNS;
  const long long point = points[slice];
  initial += slice * initial_stride;
  const int step_count = steps[slice];
  const double start = starts[slice], h = widths[slice] / step_count;

  BlockColumns columns = {x, {}, levels + point * ROWS * N, links + point * link_stride};
  for (int k = threadIdx.x; k < ENTRIES; k += THREADS) {
    const int column = first_column + k % BLOCK_COLUMNS;
    x[k] = column < COLUMNS ? initial[k / BLOCK_COLUMNS * COLUMNS + column] : double2{};
  }

  for (int step = 0; step < step_count; ++step) {
    __syncthreads();
    if (threadIdx.x < STAGES)
      evaluate_drives(start + (step + NODE[threadIdx.x]) * h, inputs + point * INPUTS,
                      drives[threadIdx.x]);
    __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) run_stage(columns, stage, h, drives[stage]);
  }
  columns.turn();
  __syncthreads();

  for (int k = threadIdx.x; k < ENTRIES; k += THREADS) {
    const int column = first_column + k % BLOCK_COLUMNS;
    if (column < COLUMNS) results[(slice * N + k / BLOCK_COLUMNS) * COLUMNS + column] = x[k];
  }
}
