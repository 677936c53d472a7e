// A team brings a Hermitian matrix in shared memory to tridiagonal form.

#include "householder.cuh"
#include "team.cuh"

constexpr int STRIDE = N | 1;  // odd, so that a column's entries fall in different banks

struct Reduction {
  Update updates[N];
  Link links[N];
  Number g[N][STRIDE], next[N];
  double sums[WARPS];
};

// Lane k owns column k. One pass over a column applies the last reflector and multiplies by the next.
// `keep` is given k, the reflector, and the lane's entry of its vector, by the lanes after k.
template <class Keep>
__device__ inline void tridiagonalise(Reduction& s, int lane, Keep keep) {
  Update own{0, 0};
  if (lane < N) s.updates[lane] = own, s.links[lane].coupling = 0;
  team_sync();
  for (int k = 0; k < N; ++k) {
    const bool is_later = k < lane && lane < N;
    Number x = 0;
    if (is_later || lane == k) x = conjugate(updated(s.g[k][lane], s.updates[k], own));
    if (lane == k) s.links[k].diagonal = real_part(x), x = 0;
    if (k == N - 1) break;
    if (lane == k + 1) s.next[k] = x;
    const double squared_length = team_sum(squared_modulus(x), s.sums);
    const Reflector reflector(s.next[k], squared_length);
    const Number v = reflector.v(x, lane == k + 1);
    if (lane == k + 1) s.links[lane].coupling = squared_length;
    if (is_later) s.next[lane] = v, keep(k, reflector, v);
    team_sync();
    Number product = 0;
    if (is_later) {
#pragma unroll 4
      for (int i = k + 1; i < N; ++i) {
        const Number entry = s.g[i][lane] = updated(s.g[i][lane], s.updates[i], own);
        product = plus_product(product, conjugate(entry), s.next[i]);
      }
    }
    own = {v, product - team_sum(real_part(conjugate(v) * product), s.sums) / 2 * v};
    if (is_later) s.updates[lane] = own;
    team_sync();
  }
  team_sync();
}
