// Splitting steps for links that are Kronecker products of small factors, for N <= 2048.
//
// One block owns BLOCK_COLUMNS columns of one slice, in shared memory, from the first step to the
// last. For the phases a thread owns whole levels. For a factor of size F it owns fibres: the F
// entries of a column that differ only in that factor's index. Warps have no role of their own.
// A link is its factors, row-major, one after another.
//
// More macros: BLOCK_COLUMNS, a power of two; BLOCKS_PER_SLICE; FACTOR_SIZES, separated by commas.

#include "splitting.cuh"

constexpr int ENTRIES = N * BLOCK_COLUMNS;
constexpr int LEVELS_PER_THREAD = (N + THREADS - 1) / THREADS;

template <int... Sizes>
constexpr int link_entries = (... + (Sizes * Sizes));

// Applies the factors, the slowest index first, to runs of `Span` entries.
template <int Span, int Size, int... Later>
__device__ inline void apply_factors(Complex* x, const Number* __restrict__ factor) {
  constexpr int STRIDE = Span / Size;
  __syncthreads();
  for (unsigned fibre = threadIdx.x; fibre < ENTRIES / Size; fibre += THREADS) {
    Complex* first = x + fibre / STRIDE * Span + fibre % STRIDE;
    Complex old[Size];
#pragma unroll
    for (int j = 0; j < Size; ++j) old[j] = first[j * STRIDE];
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      Complex sum = {};
#pragma unroll
      for (int j = 0; j < Size; ++j) sum = plus_product(sum, factor[i * Size + j], old[j]);
      first[i * STRIDE] = sum;
    }
  }
  if constexpr (sizeof...(Later) > 0) apply_factors<STRIDE, Later...>(x, factor + Size * Size);
}

struct BlockColumns {
  Complex* x;                         // shared, [N][BLOCK_COLUMNS]
  double pending[LEVELS_PER_THREAD];  // angles not yet applied, in half turns
  const double* levels;
  const Number* links;

  __device__ void add_angles(int part, double weight, const double* f) {
#pragma unroll
    for (int k = 0; k < LEVELS_PER_THREAD; ++k)
      pending[k] += weight * part_level(part, min((int)threadIdx.x + k * THREADS, N - 1), levels, f);
  }

  __device__ void apply_phases() {
    __syncthreads();
#pragma unroll
    for (int k = 0; k < LEVELS_PER_THREAD; ++k) {
      const unsigned level = threadIdx.x + k * THREADS;
      const Complex phase = phase_of(pending[k]);
      pending[k] = 0;
      if (level >= N) continue;
      // Neighbouring threads start in different columns, and so in different banks.
      const unsigned skew = level * BLOCK_COLUMNS / 8;
#pragma unroll
      for (int c = 0; c < BLOCK_COLUMNS; ++c) {
        Complex& z = x[level * BLOCK_COLUMNS + (c + skew) % BLOCK_COLUMNS];
        z = phase * z;
      }
    }
  }

  __device__ void change_basis(int hop) {
    apply_factors<ENTRIES, FACTOR_SIZES>(x, links + hop * link_entries<FACTOR_SIZES>);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) splitting_block(long long count, Arguments all) {
  __shared__ Complex x[ENTRIES];
  __shared__ double drives[STAGES][DRIVES];

  const Slice slice(all, blockIdx.x / BLOCKS_PER_SLICE);
  const int first_column = blockIdx.x % BLOCKS_PER_SLICE * BLOCK_COLUMNS;

  BlockColumns columns = {x, {}, slice.levels, slice.links};
  for (int k = threadIdx.x; k < ENTRIES; k += THREADS) {
    const int column = first_column + k % BLOCK_COLUMNS;
    x[k] = column < COLUMNS ? slice.initial[k / BLOCK_COLUMNS * COLUMNS + column] : Complex{};
  }

  for (int step = 0; step < slice.steps; ++step) {
    __syncthreads();
    if (threadIdx.x < STAGES) evaluate_drives(slice, step, threadIdx.x, drives[threadIdx.x]);
    __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) run_stage(columns, stage, slice.h, drives[stage]);
  }
  columns.apply_phases();
  __syncthreads();

  for (int k = threadIdx.x; k < ENTRIES; k += THREADS) {
    const int column = first_column + k % BLOCK_COLUMNS;
    if (column < COLUMNS) slice.result[k / BLOCK_COLUMNS * COLUMNS + column] = x[k];
  }
}
