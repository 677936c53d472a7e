// Singular values of single-precision matrices whose Gram matrix fits in shared memory.
//
// One team owns one matrix. Lane k owns column k of the Gram matrix, and then finds value k.
//
// Macros: those of householder.cuh; ROWS, of the row-major single-precision input, or 0 if the input is the
// Gram matrix itself. A matrix that is not finite gives NaN.

#include "bisection.cuh"
#include "tridiagonal.cuh"

#if ROWS
using Input = Single;
#else
using Input = Number;
#endif

// The Gram matrix's own place holds N rows of the input at a time, while its sums are in registers.
__device__ inline void form_gram(Reduction& s, const Input* a, int lane) {
  Number sums[N] = {};
  for (int first = 0; first < ROWS; first += N) {
    const int rows = min(N, ROWS - first);
#pragma unroll 8
    for (int i = 0; i < rows && lane < N; ++i) s.g[i][lane] = a[(first + i) * N + lane];
    team_sync();
    for (int i = 0; i < rows && lane < N; ++i) {
      const Number own = s.g[i][lane];
#pragma unroll
      for (int k = 0; k < N; ++k) sums[k] = plus_product(sums[k], conjugate(s.g[i][k]), own);
    }
    team_sync();
  }
#pragma unroll
  for (int k = 0; k < N; ++k)
    if (lane < N) s.g[k][lane] = sums[k];
}

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Reduction>;

extern "C" __global__ void __launch_bounds__(THREADS)
    gram_small(long long count, const Input* __restrict__ matrices, float* values) {
  const long long index = team_number();
  if (index >= count) return;
  Reduction& s = team_memory<Reduction>();
  const int lane = team_lane();
#if ROWS
  form_gram(s, matrices + index * ROWS * N, lane);
#else
#pragma unroll 8
  for (int i = 0; i < N && lane < N; ++i) s.g[i][lane] = matrices[(index * N + i) * N + lane];
#endif
  tridiagonalise(s, lane, [](int, Reflector, Number) {});
  const double scale = normalise(s.links);
  if (lane < N) values[index * N + lane] = scale * singular_value(s.links, lane);
}
