// One stage of a Runge-Kutta step of the Lindblad equation: the slope k = GX + XG† + Σ CXC† at the
// argument X, and from it the next argument. See fused.py.
//
// One thread owns ROWS entries of a column, and gathers their neighbours from the operators' rows.
// Those lie in slots, with one entry for each of TILE neighbouring rows. So a warp reads the tables
// in whole lines, and its loops have one length. A slope is only ever read by the thread that wrote
// it. For a Hermitian X only the upper triangle is worked out, and each result is also written to
// its mirror image.
//
// Macros: TILE, the side of the square that neighbouring threads own; ROWS; HERMITIAN; STAGES.

#include "complex.cuh"
#include "intrinsics.cuh"

struct Arguments {
  ARGUMENTS
};

constexpr int TEAM = TILE * TILE / ROWS;
constexpr int BLOCKS = 3;  // on a multiprocessor; with more, a thread runs out of registers

struct alignas(4 * ROWS) Sources {
  int of_row[ROWS];
};

// A row that has no entry in a slot has a negative source there, and any value.
__device__ inline Complex gathered(const Complex* x, int size, int row, int column) {
  return (row | column) < 0 ? Complex(0) : x[row * size + column];
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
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
  const Complex* __restrict__ values = all.values + (long long)(matrix / all.columns) * all.places;
  const int* __restrict__ sources = all.sources;
  const int *of_rows = all.starts + top / TILE, *of_column = all.starts + j / TILE;

  // A row past the edge repeats the last one and is not stored, so that the loops need no tests.
  int rows[ROWS];
  Complex slope[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) rows[r] = min(top + r, n - 1), slope[r] = 0;

#pragma unroll 2
  for (int b = of_column[0] + j % TILE, end = of_column[1]; b < end; b += TILE) {
    const Complex factor = conjugate(values[b]);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) slope[r] = plus_product(slope[r], factor, gathered(x, n, rows[r], sources[b]));
  }
#pragma unroll 2
  for (int a = of_rows[0] + top % TILE, end = of_rows[1]; a < end; a += TILE) {
    const Sources source = *reinterpret_cast<const Sources*>(sources + a);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) slope[r] = plus_product(slope[r], values[a + r], gathered(x, n, source.of_row[r], j));
  }
  for (int jump = 0; jump < all.jumps; ++jump) {
    of_rows += across, of_column += across;
#pragma unroll 1
    for (int a = of_rows[0] + top % TILE, end = of_rows[1]; a < end; a += TILE) {
      const Sources source = *reinterpret_cast<const Sources*>(sources + a);
#pragma unroll 1
      for (int b = of_column[0] + j % TILE, last = of_column[1]; b < last; b += TILE) {
        const Complex factor = conjugate(values[b]);
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
          slope[r] = plus_product(slope[r], factor * values[a + r], gathered(x, n, source.of_row[r], sources[b]));
      }
    }
  }

  // The state is added last, to be rounded only once: near a steady state all steps round alike.
  Complex state[ROWS], change[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    state[r] = all.state ? load_streaming(all.state + first + min(rows[r], last_row) * n + j) : 0;
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    change[r] = all.weights[all.stage] * slope[r];
    if (all.slopes && all.stage < STAGES - 1 && top + r <= last_row)
      store_streaming(all.slopes + all.stage * all.slope_stride + first + rows[r] * n + j, slope[r]);
  }
  for (int earlier = 0; earlier < all.stage; ++earlier) {
    const double weight = all.weights[earlier];
    const Complex* column = all.slopes + earlier * all.slope_stride + first + j;
    if (weight == 0) continue;
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
      change[r] = plus_product(change[r], weight, load_streaming(column + min(rows[r], last_row) * n));
  }

#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const int i = top + r;
    if (i > last_row) break;
    Complex result = state[r] + change[r];
    if (HERMITIAN && i == j) result.im = 0;
    all.result[first + i * n + j] = result;
    if (HERMITIAN && i < j) all.result[first + j * n + i] = conjugate(result);
  }
}
