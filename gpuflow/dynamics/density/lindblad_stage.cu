// One stage of a Runge-Kutta step of the Lindblad equation: the slope k = GX + XG† + Σ CXC† at the
// argument X, and from it the next argument. See fused.py.
//
// One thread owns ROWS entries of a column, and gathers their neighbours from the operators' rows.
// Neighbouring threads share the operators' row i but not their row j, whose scattered reads would
// take most of the time if they served only one entry. A slope is only ever read by the thread that
// wrote it. For a Hermitian X only the upper triangle is worked out, and each result is also
// written to its mirror image.
//
// Macros: TILE, the side of the square that neighbouring threads own; ROWS; HERMITIAN; STAGES.

#include "complex.cuh"

struct Arguments {
  ARGUMENTS
};

constexpr int TEAM = TILE * TILE / ROWS;

extern "C" __global__ void __launch_bounds__(THREADS)
    lindblad_stage(long long tiles, Arguments all) {
  const long long index = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (index >= tiles * TEAM) return;
  const int n = all.size;
  const unsigned across = (n + TILE - 1) / TILE, tile = index / TEAM;
  const unsigned matrix = tile / (across * across), within = threadIdx.x % TEAM;
  const int top = tile / across % across * TILE + within / TILE * ROWS;
  const int j = tile % across * TILE + within % TILE, last_row = HERMITIAN ? j : n - 1;
  if (j >= n || top > last_row) return;

  const long long first = (long long)matrix * n * n;
  const Complex* __restrict__ x = all.argument + first;
  const Complex* __restrict__ values = all.values + (long long)(matrix / all.columns) * all.entries;
  const int* __restrict__ sources = all.sources;
  const int* __restrict__ starts = all.starts;

  // A row past the edge repeats the last one and is not stored, so that the loops need no tests.
  int rows[ROWS];
  Complex slope[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) rows[r] = min(top + r, n - 1), slope[r] = 0;

  for (int b = starts[j], end = starts[j + 1]; b < end; ++b) {
    const Complex factor = conjugate(values[b]), *column = x + sources[b];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) slope[r] = plus_product(slope[r], factor, column[rows[r] * n]);
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
#pragma unroll 4
    for (int a = starts[rows[r]], end = starts[rows[r] + 1]; a < end; ++a)
      slope[r] = plus_product(slope[r], values[a], x[sources[a] * n + j]);
  }
  for (int jump = 0; jump < all.jumps; ++jump) {
    starts += n;
    for (int b = starts[j], last = starts[j + 1]; b < last; ++b) {
      const Complex factor = conjugate(values[b]), *column = x + sources[b];
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        for (int a = starts[rows[r]], end = starts[rows[r] + 1]; a < end; ++a)
          slope[r] = plus_product(slope[r], factor * values[a], column[sources[a] * n]);
    }
  }

  // Every load comes before the first store, so that they can all be under way at once.
  Complex result[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const Complex state = all.state ? all.state[first + min(rows[r], last_row) * n + j] : 0;
    result[r] = plus_product(state, all.weights[all.stage], slope[r]);
  }
  for (int earlier = 0; earlier < all.stage; ++earlier) {
    const double weight = all.weights[earlier];
    const Complex* column = all.slopes + earlier * all.slope_stride + first + j;
    if (weight == 0) continue;
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
      result[r] = plus_product(result[r], weight, column[min(rows[r], last_row) * n]);
  }

#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const int i = top + r;
    if (i > last_row) break;
    const long long own = first + i * n + j;
    if (all.slopes && all.stage < STAGES - 1)
      all.slopes[all.stage * all.slope_stride + own] = slope[r];
    if (HERMITIAN && i == j) result[r].im = 0;
    all.result[own] = result[r];
    if (HERMITIAN && i < j) all.result[first + j * n + i] = conjugate(result[r]);
  }
}
