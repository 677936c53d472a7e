// From the vectors of real tridiagonal forms to those of their Hermitian matrices, both (N, LEVELS).
//
// A team holds a few columns in its registers, and applies every reflector to them. Its lanes share the
// rows in turn, so that they read a reflector together.
//
// Macros: those of householder.cuh, which describes the reflectors; LEVELS; COLUMNS, of a team.

#include "team.cuh"

constexpr int OWN_ROWS = (N + TEAM - 1) / TEAM, TEAMS = (LEVELS + COLUMNS - 1) / COLUMNS;

extern "C" __device__ MemoryNeeds memory_needs = {0, 0};

extern "C" __global__ void __launch_bounds__(THREADS)
    back_transform(long long count, const Number* __restrict__ reflectors, const double* __restrict__ given,
                   Number* __restrict__ vectors) {
  if (team_number() >= count) return;
  const long long index = team_number() / TEAMS;
  const int first = team_number() % TEAMS * COLUMNS, lane = team_lane();
  reflectors += index * N * N, given += index * N * LEVELS + first, vectors += index * N * LEVELS + first;
  Number x[OWN_ROWS][COLUMNS];
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const int row = r * TEAM + lane;
      x[r][c] = row < N && first + c < LEVELS ? given[row * LEVELS + c] * reflectors[row * N + row] : 0;
    }
  for (int k = N - 2; k >= 0; --k) {
    Number v[OWN_ROWS], overlap[COLUMNS] = {};
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      const int row = r * TEAM + lane;
      v[r] = k < row && row < N ? reflectors[k * N + row] : 0;
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) overlap[c] = plus_product(overlap[c], conjugate(v[r]), x[r][c]);
      overlap[c] = -lanes_sum<TEAM>(overlap[c]);
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) x[r][c] = plus_product(x[r][c], v[r], overlap[c]);
    }
  }
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
      if (r * TEAM + lane < N && first + c < LEVELS) vectors[(r * TEAM + lane) * LEVELS + c] = x[r][c];
}
