// The tridiagonal forms of Hermitian matrices that fit in shared memory. One team owns one matrix.
//
// Macros: those of householder.cuh; KEEPS, whether to keep the reflectors as that describes.

#include "tridiagonal.cuh"

struct Shared {
  Reduction r;
  Number phase;
};

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Shared>;

extern "C" __global__ void __launch_bounds__(THREADS)
    reduce_small(long long count, const Number* __restrict__ matrices, Link* links, Number* reflectors) {
  const long long index = team_number();
  if (index >= count) return;
  Shared& s = team_memory<Shared>();
  const int lane = team_lane();
  reflectors += index * N * N;
#pragma unroll 8
  for (int i = 0; i < N && lane < N; ++i) s.r.g[i][lane] = matrices[(index * N + i) * N + lane];
  if (KEEPS && lane == 0) reflectors[0] = s.phase = 1;
  tridiagonalise(s.r, lane, [&](int k, Reflector reflector, Number v) {
    if (KEEPS) reflectors[k * N + lane] = v;
    if (KEEPS && lane == k + 1) reflectors[lane * N + lane] = s.phase = next_phase(s.phase, reflector.shift);
  });
  if (lane < N) links[index * N + lane] = s.r.links[lane];
}
