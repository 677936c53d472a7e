// Singular values of single-precision matrices whose Gram matrix fits in shared memory.
//
// One team owns one matrix. Lane k owns column k of the Gram matrix, and then finds value k.
//
// Macros: those of gram.cuh; ROWS, of the row-major single-precision input, or 0 if the input is the
// Gram matrix itself. A matrix that is not finite gives NaN.

#include "complex.cuh"
#include "team.cuh"
#include "gram.cuh"

#if !ROWS
using Input = Number;
#elif COMPLEX
struct alignas(8) Input {
  float re, im;
  __device__ operator Complex() const { return {re, im}; }
};
#else
using Input = float;
#endif

struct Shared {
  Update updates[N];
  Link links[N];
  Number gram[N][N], next[N];
  double sums[WARPS];
};

// The Gram matrix's own place holds N rows of the input at a time, while its sums are in registers.
__device__ inline void form_gram(Shared& s, const Input* a, int lane) {
  Number sums[N] = {};
  for (int first = 0; first < ROWS; first += N) {
    const int rows = min(N, ROWS - first);
#pragma unroll 8
    for (int i = 0; i < rows && lane < N; ++i) s.gram[i][lane] = a[(first + i) * N + lane];
    team_sync();
    for (int i = 0; i < rows && lane < N; ++i) {
      const Number own = s.gram[i][lane];
#pragma unroll
      for (int k = 0; k < N; ++k) sums[k] = plus_product(sums[k], conjugate(s.gram[i][k]), own);
    }
    team_sync();
  }
#pragma unroll
  for (int k = 0; k < N; ++k)
    if (lane < N) s.gram[k][lane] = sums[k];
}

// One pass over a column applies the last reflector and multiplies by the next.
__device__ inline void tridiagonalise(Shared& s, int lane) {
  Update own{0, 0};
  if (lane < N) s.updates[lane] = own, s.links[lane].coupling = 0;
  team_sync();
  for (int k = 0; k < N; ++k) {
    const bool is_later = k < lane && lane < N;
    Number x = 0;
    if (is_later || lane == k) x = conjugate(updated(s.gram[k][lane], s.updates[k], own));
    if (lane == k) s.links[k].diagonal = real_part(x), x = 0;
    if (k == N - 1) break;
    if (lane == k + 1) s.next[k] = x;
    const double squared_length = team_sum(squared_modulus(x), s.sums);
    const Number v = Reflector(s.next[k], squared_length).v(x, lane == k + 1);
    if (lane == k + 1) s.links[lane].coupling = squared_length;
    if (is_later) s.next[lane] = v;
    team_sync();
    Number product = 0;
    if (is_later) {
#pragma unroll 4
      for (int i = k + 1; i < N; ++i) {
        const Number entry = s.gram[i][lane] = updated(s.gram[i][lane], s.updates[i], own);
        product = plus_product(product, conjugate(entry), s.next[i]);
      }
    }
    own = {v, product - team_sum(real_part(conjugate(v) * product), s.sums) / 2 * v};
    if (is_later) s.updates[lane] = own;
    team_sync();
  }
  team_sync();
}

extern "C" __global__ void __launch_bounds__(BLOCK)
    gram_small(long long count, const Input* __restrict__ matrices, float* values) {
  const long long index = team_number();
  if (index >= count) return;
  Shared& s = team_memory<Shared>();
  const int lane = team_lane();
#if ROWS
  form_gram(s, matrices + index * ROWS * N, lane);
#else
#pragma unroll 8
  for (int i = 0; i < N && lane < N; ++i) s.gram[i][lane] = matrices[(index * N + i) * N + lane];
#endif
  tridiagonalise(s, lane);
  const double scale = normalise(s.links);
  if (lane < N) values[index * N + lane] = scale * singular_value(s.links, lane);
}
