// One stage of a Runge-Kutta step of the Lindblad equation: the slope k = GX + XG† + Σ CXC† at the
// argument X, and from it the next argument. See fused.py.
//
// One thread owns one entry, and gathers its neighbours from the operators' rows. A slope is only
// ever read by the thread that wrote it. For a Hermitian X only the upper triangle is worked out,
// and each result is also written to its mirror image.
//
// Macros: TILE, the side of the square that neighbouring threads own; HERMITIAN; STAGES.

#include "complex.cuh"

struct Arguments {
  ARGUMENTS
};

extern "C" __global__ void __launch_bounds__(THREADS)
    lindblad_stage(long long tiles, Arguments all) {
  const long long index = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (index >= tiles * (TILE * TILE)) return;
  const int n = all.size;
  const unsigned across = (n + TILE - 1) / TILE, tile = index / (TILE * TILE);
  const unsigned matrix = tile / (across * across), within = threadIdx.x % (TILE * TILE);
  const int i = tile / across % across * TILE + within / TILE;
  const int j = tile % across * TILE + within % TILE;
  if (i >= n || j >= n || (HERMITIAN && i > j)) return;

  const long long first = (long long)matrix * n * n, own = first + i * n + j;
  const Complex* __restrict__ x = all.argument + first;
  const Complex* __restrict__ values = all.values + (long long)(matrix / all.columns) * all.entries;
  const int* __restrict__ sources = all.sources;
  const int* __restrict__ starts = all.starts;

  // These loads come first and do not depend on each other, so that they are all under way at once.
  Complex result = all.state ? all.state[own] : Complex(0);
#pragma unroll
  for (int earlier = 0; earlier < STAGES - 1; ++earlier) {
    const double weight = earlier < all.stage ? all.weights[earlier] : 0;
    if (weight != 0)
      result = plus_product(result, weight, all.slopes[earlier * all.slope_stride + own]);
  }

  Complex slope = 0;
  for (int a = starts[i], end = starts[i + 1]; a < end; ++a)
    slope = plus_product(slope, values[a], x[sources[a] * n + j]);
  for (int b = starts[j], end = starts[j + 1]; b < end; ++b)
    slope = plus_product(slope, conjugate(values[b]), x[i * n + sources[b]]);
  for (int jump = 0; jump < all.jumps; ++jump) {
    starts += n;
    for (int a = starts[i], end = starts[i + 1]; a < end; ++a) {
      const Complex* row = x + sources[a] * n;
      Complex inner = 0;
      for (int b = starts[j], last = starts[j + 1]; b < last; ++b)
        inner = plus_product(inner, conjugate(values[b]), row[sources[b]]);
      slope = plus_product(slope, values[a], inner);
    }
  }

  if (all.slopes && all.stage < STAGES - 1) all.slopes[all.stage * all.slope_stride + own] = slope;
  result = plus_product(result, all.weights[all.stage], slope);
  if (HERMITIAN && i == j) result.im = 0;
  all.result[own] = result;
  if (HERMITIAN && i < j) all.result[first + j * n + i] = conjugate(result);
}
