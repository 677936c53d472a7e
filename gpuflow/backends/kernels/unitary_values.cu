// The diagonal of V^H U V, and how far the rest of it can move those values. See linalg/unitary.py.
//
// One team owns one matrix. Lane k owns row k of V^H U, in registers.
//
// Macros: N, at most 32; COMPLEX, whether V is.

#include "complex.cuh"
#include "team.cuh"

#if COMPLEX
using Number = Complex;
#else
using Number = double;
#endif

struct Shared {
  Complex u[N * N], values[N];
  Number v[N * N];
  double numbers[N];
};

extern "C" __global__ void __launch_bounds__(BLOCK)
    unitary_values(long long count, const Complex* __restrict__ u, const Number* __restrict__ v,
                   Complex* values, double* errors) {
  const long long index = team_number();
  if (index >= count) return;
  Shared& s = team_memory<Shared>();
  const int lane = min(team_lane(), N - 1);  // spare lanes repeat the last
#pragma unroll 4
  for (int k = team_lane(); k < N * N; k += TEAM) s.u[k] = u[index * N * N + k], s.v[k] = v[index * N * N + k];
  team_sync();
  Complex row[N] = {};
  for (int i = 0; i < N; ++i) {
    const Number own = conjugate(s.v[i * N + lane]);
#pragma unroll
    for (int k = 0; k < N; ++k) row[k] = plus_product(row[k], own, s.u[i * N + k]);
  }
  const auto mixing = [&](int column) {
    Complex sum = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) sum = plus_product(sum, s.v[k * N + column], row[k]);
    return sum;
  };
  const Complex value = values[index * N + lane] = s.values[lane] = mixing(lane);
  team_sync();
  double shift = 0;
  for (int column = 0; column < N; ++column) {
    const double size = column == lane ? 0 : squared_modulus(mixing(column));
    shift += size * rsqrt(fmax(size, squared_modulus(s.values[column] - value)) + 1e-300);
  }
  const double error = team_largest(shift == shift ? shift : 1e300, s.numbers);
  if (lane == 0) errors[index] = error < 1e300 ? error : nan("");
}
