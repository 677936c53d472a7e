// Multiplies each row of a complex matrix by its own phase, exp(-i angle), in place.
//
// One thread owns one entry. It computes the phase again rather than share it, which costs less
// than the entry's trip through memory.

#include "complex.cuh"

extern "C" __global__ void apply_phases(long long count, Complex* __restrict__ entries,
                                        const double* __restrict__ angles, int columns) {
  const long long index = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (index >= count) return;
  Complex phase;
  sincos(-angles[index / columns], &phase.im, &phase.re);
  entries[index] = phase * entries[index];
}
