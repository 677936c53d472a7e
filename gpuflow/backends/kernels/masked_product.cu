// scale * (a b) on the tiles that a mask keeps, and 0 on the other tiles that the result holds.
//
// One warp owns one strip: up to four tiles of one row of tiles, in any columns. It loads its operands
// straight into the tensor cores' registers. The order of a sum's terms is free, so a lane's quad serves
// as whichever four terms the instruction wants from it. Lane l supplies columns 2 (l / 4) and the next
// of b to one instruction each, and so ends up with a quad of the result.
//
// Macros: those of tiles.cuh; OUT_BITS; and, each 0 or 1, TRANSPOSED, whether b is held as (n, k), and
// A_IS_MASKED and B_IS_MASKED, whether their patterns are needed.

#include "tiles.cuh"
#include "tensor_cores.cuh"

constexpr int WIDTH = 4, WARPS = 4, WHOLE_PATTERN = 1;
using Quad = Pack<Entry, 4>;

struct alignas(16) Strip {
  int first_term, end_term, height, kept;  // its first `kept` tiles are computed, and the others are 0
  int offset[WIDTH];                       // in the result; -1 for no tile
  int pattern[WIDTH], column[WIDTH];
};

// A kept tile of a.
struct alignas(16) Term {
  int offset, pattern, inner, unused;
};

#if BITS == 32

// The tensor cores read 11 bits of a float. With the rest as a second operand, three products keep
// nearly all 24.
struct Operand {
  unsigned high[4], low[4];
  __device__ Operand(Quad quad) {
    constexpr unsigned LAST_BIT = 1 << 13;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = (__float_as_uint(quad.x[i]) + LAST_BIT / 2) & ~(LAST_BIT - 1);
      low[i] = __float_as_uint(quad.x[i] - __uint_as_float(high[i]));
    }
  }
};

__device__ inline void add_16_terms(float (&sums)[4], const unsigned (&top)[4],
                                    const unsigned (&bottom)[4], const unsigned (&b)[4]) {
  mma_tf32_m16n8k8(sums, {top[0], bottom[0], top[1], bottom[1]}, {b[0], b[1]});
  mma_tf32_m16n8k8(sums, {top[2], bottom[2], top[3], bottom[3]}, {b[2], b[3]});
}

// They also round their sums towards 0, so each tile's product is added up outside them.
__device__ inline void multiply_add(float (&sums)[4], Operand top, Operand bottom, Operand b) {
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
  mma_f16_m16n8k16(sums, {top.first, bottom.first, top.second, bottom.second}, {b.first, b.second});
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

#if OUT_BITS == 16
using Out = Half;
__device__ inline Out rounded(Sum x) { return half_bits(x); }
__device__ inline bool fits(Sum x) { return fabsf(x) < 65520; }
#else
using Out = Sum;
__device__ inline Out rounded(Sum x) { return x; }
__device__ inline bool fits(Sum x) { return isfinite(x); }
#endif

// The lane's terms of its two columns of a tile of b.
__device__ inline void load_b(Quad (&quads)[2], const Entry* tile, int stride, const Pattern& pattern) {
  const int column = 2 * lane_row(), term = lane_column();
  const auto bits = [&](int row, int first) { return B_IS_MASKED ? pattern.rows[row] >> first : ~0u; };
#pragma unroll
  for (int i = 0; i < (TRANSPOSED ? 2 : 4); ++i) {
    if (TRANSPOSED) {
      quads[i % 2] = load<4>(tile + (column + i) * stride + term, bits(column + i, term));
    } else {
      const Pack<Entry, 2> pair = load<2>(tile + (term + i) * stride + column, bits(term + i, column));
      quads[0].x[i] = pair.x[0], quads[1].x[i] = pair.x[1];
    }
  }
}

// Returns whether the kept entries are finite.
__device__ inline bool write_tile(Out* tile, int stride, int height, int width, const Sum (&sums)[2][4],
                                  Sum scale, const Pattern& pattern) {
  bool is_finite = true;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row() + 8 * half;
    const unsigned kept = pattern.rows[row] >> lane_column();
    Pack<Out, 4> quad;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Sum value = kept >> i & 1 ? scale * sums[i % 2][2 * half + i / 2] : 0;
      is_finite &= fits(value);
      quad.x[i] = rounded(value);
    }
    const unsigned inside = row < height ? ((1u << min(width, TILE)) - 1) >> lane_column() : 0;
    store(tile + row * stride + lane_column(), quad, inside);
  }
  return is_finite;
}

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    masked_product(int count, int strips_each, int a_size, int b_size, int out_size, int b_tiles,
                   int tile_columns, int a_stride, int b_stride, int out_stride, int out_columns,
                   double scale, const Pick* __restrict__ picks, const Strip* __restrict__ strips,
                   const Term* __restrict__ terms, const int* __restrict__ b_table,
                   const Pattern* __restrict__ patterns, const Pattern* __restrict__ a_patterns,
                   const Pattern* __restrict__ b_patterns, const Entry* __restrict__ a,
                   const Entry* __restrict__ b, Out* __restrict__ out, bool* __restrict__ invalid) {
  const long long matrix = warp_number() / strips_each;
  if (matrix >= count) return;
  const Pick pick = picks[matrix];
  const Strip strip = strips[(long long)pick.variant * strips_each + warp_number() % strips_each];
  a += (long long)pick.a * a_size + lane_row() * a_stride + lane_column();
  b += (long long)pick.b * b_size;
  b_table += (long long)pick.variant * b_tiles;

  Sum sums[WIDTH][2][4] = {};
  Term next = terms[strip.first_term];
  for (int number = strip.first_term; strip.kept && number < strip.end_term; ++number) {
    const Term term = next;
    next = terms[number + 1];
    Quad of_a[2], of_b[WIDTH][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned row = A_IS_MASKED ? a_patterns[term.pattern].rows[lane_row() + 8 * half] : ~0u;
      of_a[half] = load<4>(a + term.offset + 8 * half * a_stride, row >> lane_column());
    }
    int b_pattern[WIDTH];
#pragma unroll
    for (int t = 0; t < WIDTH; ++t) {
      // A tile that is not kept repeats the first one's loads, so that all can be in flight at once.
      const int column = t < strip.kept ? strip.column[t] : strip.column[0];
      const int offset = TRANSPOSED ? column * b_stride + term.inner : term.inner * b_stride + column;
      b_pattern[t] = B_IS_MASKED ? b_table[term.inner * tile_columns + column] : WHOLE_PATTERN;
      load_b(of_b[t], b + TILE * offset, b_stride, b_patterns[b_pattern[t]]);
    }
    const Operand top(of_a[0]), bottom(of_a[1]);
#pragma unroll
    for (int t = 0; t < WIDTH; ++t) {
      if (t >= strip.kept || b_pattern[t] == NO_PATTERN) continue;
      multiply_add(sums[t][0], top, bottom, of_b[t][0]);
      multiply_add(sums[t][1], top, bottom, of_b[t][1]);
    }
  }

#pragma unroll
  for (int t = 0; t < WIDTH; ++t) {
    if (strip.offset[t] < 0) break;
    Out* tile = out + matrix * out_size + strip.offset[t];
    const int width = out_columns - TILE * strip.column[t];
    if (!write_tile(tile, out_stride, strip.height, width, sums[t], scale, patterns[strip.pattern[t]]))
      invalid[matrix] = true;
  }
}
