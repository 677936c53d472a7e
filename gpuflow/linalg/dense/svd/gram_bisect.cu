// The square roots of the eigenvalues of the tridiagonal matrices from reduce_step.cu, largest first.
//
// PARTS teams share a matrix, each with its own copy, and a lane finds one value.
//
// Macros: those of householder.cuh; PARTS.

#include "bisection.cuh"

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Link[N]>;

extern "C" __global__ void __launch_bounds__(THREADS)
    gram_bisect(long long count, const Link* __restrict__ matrices, float* values) {
  const long long index = team_number() / PARTS;
  const int rank = team_number() % PARTS * TEAM + team_lane();
  Link* links = team_memory<Link[N]>();
  for (int k = team_lane(); k < N; k += TEAM) links[k] = matrices[index * N + k];
  team_sync();
  const double scale = normalise(links);
  if (rank < N) values[index * N + rank] = scale * singular_value(links, rank);
}
