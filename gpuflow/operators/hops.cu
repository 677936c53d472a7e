// Applies a diagonal and a sum of hops to states, or measures it in them. See hops.py.
//
// One thread owns one entry of one state. Neighbouring threads have neighbouring rows, and a hop
// moves them alike, so its reads are contiguous. Each state is padded to whole warps, and with
// MEASURES a warp writes only the sum of its products.
//
// Macros: LEVELS, of a site; MEASURES.

#include "complex.cuh"

struct Arguments {
  ARGUMENTS
};

extern "C" __global__ void __launch_bounds__(THREADS) hops(long long count, Arguments all) {
  const long long index = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (index >= count) return;
  const long long state = index / all.padded, point = state / all.columns;
  const int row = index % all.padded;
  const Complex* x = all.states + state * all.size;

  Complex sum = {};
  if (row < all.size) {
    if (all.diagonal) sum = all.diagonal[point * all.diagonal_stride + row] * x[row];
    for (int hop = 0; hop < all.hops; ++hop) {
      Complex entry = all.coefficients[point * all.coefficient_stride + hop];
      int column = row;
      for (int factor = all.first_factors[hop]; factor < all.first_factors[hop + 1]; ++factor) {
        const unsigned stride = all.strides[factor];
        const int digit = LEVELS == 2 ? (row & stride) != 0 : row / stride % LEVELS;
        entry = entry * all.weights[factor * LEVELS + digit];
        column += ((digit + all.shifts[factor]) % LEVELS - digit) * (int)stride;
      }
      if (entry.re != 0 || entry.im != 0) sum = plus_product(sum, entry, x[column]);
    }
  }
#if MEASURES
  if (row < all.size) sum = conjugate(x[row]) * sum;
  for (int apart = WARP / 2; apart; apart /= 2)
    sum = sum + Complex(__shfl_xor_sync(~0u, sum.re, apart), __shfl_xor_sync(~0u, sum.im, apart));
  if (index % WARP == 0) all.results[index / WARP] = sum;
#else
  if (row < all.size) all.results[state * all.size + row] = sum;
#endif
}
