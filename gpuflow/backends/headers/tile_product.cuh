// The product of a 16 x 16 tile and 8 columns of another, added to a warp's sums. Each lane gives a quad
// of terms from its top row, from its bottom row, and from its column. The order of a sum's terms is
// free, so a quad serves as whichever four the instruction wants from that lane.
//
// Macros: those of tiles.cuh; BFLOAT, whether entries of 16 bits are bfloat16.

#include "tiles.cuh"

#if BITS == 32

// The tensor cores read 11 bits of a float. With the rest as a second operand, three products keep
// nearly all 24. If one side is rounded and not cut, the fourth product, which is left out, has no bias.
template <bool IS_ROUNDED>
struct Split {
  unsigned high[4], low[4];
  __device__ Split(Quad quad) {
    constexpr unsigned LAST_BIT = 1 << 13;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = (__float_as_uint(quad.x[i]) + IS_ROUNDED * LAST_BIT / 2) & ~(LAST_BIT - 1);
      low[i] = __float_as_uint(quad.x[i] - __uint_as_float(high[i]));
    }
  }
};
using Operand = Split<true>;

__device__ inline void add_16_terms(float (&sums)[4], const unsigned (&top)[4],
                                    const unsigned (&bottom)[4], const unsigned (&b)[4]) {
  mma_tf32_m16n8k8(sums, {top[0], bottom[0], top[1], bottom[1]}, {b[0], b[1]});
  mma_tf32_m16n8k8(sums, {top[2], bottom[2], top[3], bottom[3]}, {b[2], b[3]});
}

// They also round their sums towards 0, so each tile's product is added up outside them.
__device__ inline void multiply_add(float (&sums)[4], Operand top, Operand bottom, Split<false> b) {
  float own[4] = {};
  add_16_terms(own, top.low, bottom.low, b.high);
  add_16_terms(own, top.high, bottom.high, b.low);
  add_16_terms(own, top.high, bottom.high, b.high);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += own[i];
}

#elif BITS == 16

struct Operand {
  unsigned first, second;
  __device__ Operand(Quad q) : first(q.x[0] | unsigned(q.x[1]) << 16), second(q.x[2] | unsigned(q.x[3]) << 16) {}
};

__device__ inline void multiply_add(float (&sums)[4], Operand top, Operand bottom, Operand b) {
  const unsigned a[] = {top.first, bottom.first, top.second, bottom.second};
  if (BFLOAT) mma_bf16_m16n8k16(sums, a, {b.first, b.second});
  else mma_f16_m16n8k16(sums, a, {b.first, b.second});
}

#else

using Operand = Quad;

__device__ inline void multiply_add(double (&sums)[4], Operand top, Operand bottom, Operand b) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    mma_f64_m8n8k4(sums[0], sums[1], top.x[i], b.x[i]);
    mma_f64_m8n8k4(sums[2], sums[3], bottom.x[i], b.x[i]);
  }
}

#endif
