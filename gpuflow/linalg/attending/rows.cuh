// Rounding and widening entries, and sums along a row that four lanes share.
//
// Macros: those of tiles.cuh; BFLOAT.

#include "tiles.cuh"

#if BITS == 16

__device__ inline unsigned rounded_pair(Sum first, Sum second) {
  return BFLOAT ? bfloat_pair(first, second) : half_pair(first, second);
}

__device__ inline Sum widened(Entry x) { return BFLOAT ? __uint_as_float(unsigned(x) << 16) : half_value(x); }

#else

__device__ inline Sum widened(Entry x) { return x; }

#endif

__device__ inline Sum sum_over_the_quad(Sum x) {
  for (int bits = 1; bits < 4; bits *= 2) x += __shfl_xor_sync(~0u, x, bits);
  return x;
}

// Of two rows of this length. The whole warp must call it, with the rows that are outside too.
template <int LENGTH>
__device__ inline Sum dot(const Entry* a, const Entry* b, bool is_inside) {
  constexpr int COUNT = 16 / sizeof(Entry);
  Sum sum = 0;
#pragma unroll
  for (int start = 0; start < LENGTH; start += 4 * COUNT) {
    const int first = start + threadIdx.x % 4 * COUNT;
    const unsigned bits = is_inside ? (1u << max(0, min(LENGTH - first, COUNT))) - 1 : 0;
    const Pack<Entry, COUNT> x = load<COUNT>(a + first, bits), y = load<COUNT>(b + first, bits);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sum += widened(x.x[i]) * widened(y.x[i]);
  }
  return sum_over_the_quad(sum);
}
