// The diagonal of V^H U V, how far the rest of it can move those values, and V with slight mixing
// rotated out. unitary.py has the same in array operations.
//
// One team owns one matrix. Lane k owns row k of V^H U V, and then column k of the new V.
//
// Macros: N, at most 32; COMPLEX, whether V is; VECTORS, whether the new V is wanted; SLIGHT_MIXING; TINY.

#include "team.cuh"

struct Shared {
  union {
    Complex u[N * N], mixing[N * N];
  };
  Complex values[N];
  Number v[N * N];
  double numbers[N];
};

// Turns U into V^H U V.
__device__ inline void change_basis(Shared& s, int lane) {
  Complex row[N] = {};
  for (int i = 0; i < N; ++i) {
    const Number own = conjugate(s.v[i * N + lane]);
#pragma unroll
    for (int k = 0; k < N; ++k) row[k] = plus_product(row[k], own, s.u[i * N + k]);
  }
  team_sync();
  for (int column = 0; column < N; ++column) {
    Complex sum = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) sum = plus_product(sum, s.v[k * N + column], row[k]);
    s.mixing[column * N + lane] = sum;  // transposed, so that the lanes use different banks
    if (column == lane) s.values[lane] = sum;
  }
  team_sync();
}

__device__ inline double largest_shift(const Shared& s, int lane) {
  double shift = 0;
  for (int k = 0; k < N; ++k) {
    const double size = k == lane ? 0 : squared_modulus(s.mixing[k * N + lane]);
    shift += size * rsqrt(fmax(size, squared_modulus(s.values[k] - s.values[lane])) + TINY);
  }
  return shift;
}

// Writes the lane's column of the new V. Returns the length of the mixing that was too strong for that.
__device__ inline double unmix(const Shared& s, int lane, Complex* vectors) {
  Complex rotation[N];
  double left_over = 0;
#pragma unroll
  for (int k = 0; k < N; ++k) {
    const Complex in_row = s.mixing[k * N + lane], in_column = s.mixing[lane * N + k];
    const Complex gap = s.values[lane] - s.values[k];
    const double size = fmax(squared_modulus(in_row), squared_modulus(in_column));
    const bool is_slight = size + TINY < SLIGHT_MIXING * SLIGHT_MIXING * squared_modulus(gap);
    const Complex inverse = is_slight ? 0.5 * reciprocal(gap) : Complex(0);
    rotation[k] = in_column * inverse + conjugate(in_row * inverse);
    if (!is_slight && k != lane) left_over += squared_modulus(in_row);
  }
  for (int i = 0; i < N; ++i) {
    Complex change = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) change = plus_product(change, s.v[i * N + k], rotation[k]);
    vectors[i * N + lane] = s.v[i * N + lane] + change;
  }
  return sqrt(left_over);
}

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Shared>;

extern "C" __global__ void __launch_bounds__(THREADS)
    unitary(long long count, const Complex* __restrict__ u, const Number* __restrict__ v,
            Complex* values, double* errors, Complex* vectors) {
  const long long index = team_number(), first = index * N * N;
  if (index >= count) return;
  Shared& s = team_memory<Shared>();
  const int lane = min(team_lane(), N - 1);  // spare lanes repeat the last
#pragma unroll 4
  for (int k = team_lane(); k < N * N; k += TEAM) s.u[k] = u[first + k], s.v[k] = v[first + k];
  team_sync();
  change_basis(s, lane);
  values[index * N + lane] = s.values[lane];
  const double shift = largest_shift(s, lane);
  const double residual = VECTORS ? unmix(s, lane, vectors + first) : 0;
  const double error = team_largest(shift == shift ? fmax(shift, residual) : 1 / TINY, s.numbers);
  if (lane == 0) errors[index] = error < 1 / TINY ? error : nan("");
}
