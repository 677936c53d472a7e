// Multiplies each row of a complex matrix by its own phase, exp(-i angle), in place.
//
// One thread owns one entry. It computes the phase again rather than share it, which costs less
// than the entry's trip through memory.
//
// Macros: COLUMNS, the length of a row.

extern "C" __global__ void turn(double2* __restrict__ entries, const double* __restrict__ angles,
                                long long count) {
  const long long index = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (index >= count) return;
  const double2 z = entries[index];
  double sine, cosine;
  sincos(angles[index / COLUMNS], &sine, &cosine);
  entries[index] = make_double2(cosine * z.x + sine * z.y, cosine * z.y - sine * z.x);
}
