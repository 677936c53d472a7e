// Eigenvalues and eigenvectors of Hermitian matrices of size N <= 4, by cyclic Jacobi rotations.
//
// One thread owns one matrix, in registers. Warps and blocks share nothing. Matrices are row-major;
// eigenvalues come out ascending, with eigenvectors in columns. A matrix that is not finite, or
// does not converge, gives NaN.
//
// Macros: N, and COMPLEX, which is 0 or 1.

#include "complex.cuh"

constexpr int MOST_SWEEPS = 30;         // six are usual
constexpr double BELOW_ROUNDING = 1e-18;  // of the largest entry

template <class T>
__device__ inline void exchange(T& a, T& b) {
  const T old = a;
  a = b;
  b = old;
}

// (p, q) becomes (c p - conj(s) q, s p + c q).
__device__ inline void rotate(Number& p, Number& q, double c, Number s) {
  const Number old = p;
  p = c * p - conjugate(s) * q;
  q = c * q + s * old;
}

// Zeroes a[p][q], unless it is already below `small`, and says whether it did.
__device__ inline bool eliminate(Number (&a)[N][N], Number (&v)[N][N], int p, int q, double small) {
  const double size = modulus(a[p][q]);
  if (!(size > small)) return false;
  const double ratio = (real_part(a[q][q]) / 2 - real_part(a[p][p]) / 2) / size;
  const double tangent = copysign(1.0, ratio) / (fabs(ratio) + hypot(1.0, ratio));
  const double c = rhypot(1.0, tangent);
  const Number s = c * (tangent * (a[p][q] / size));
  a[p][p] = a[p][p] - tangent * size;
  a[q][q] = a[q][q] + tangent * size;
  a[p][q] = a[q][p] = 0;
#pragma unroll
  for (int k = 0; k < N; ++k) {
    rotate(v[k][p], v[k][q], c, s);
    if (k == p || k == q) continue;
    rotate(a[k][p], a[k][q], c, s);
    a[p][k] = conjugate(a[k][p]);
    a[q][k] = conjugate(a[k][q]);
  }
  return true;
}

__device__ inline void sort_by_eigenvalue(Number (&a)[N][N], Number (&v)[N][N]) {
#pragma unroll
  for (int pass = 1; pass < N; ++pass)
#pragma unroll
    for (int i = 0; i < N - pass; ++i) {
      if (real_part(a[i][i]) <= real_part(a[i + 1][i + 1])) continue;
      exchange(a[i][i], a[i + 1][i + 1]);
#pragma unroll
      for (int k = 0; k < N; ++k) exchange(v[k][i], v[k][i + 1]);
    }
}

extern "C" __global__ void eigh_thread(long long count, const Number* __restrict__ matrices,
                                       double* __restrict__ values, Number* __restrict__ vectors) {
  const long long index = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (index >= count) return;

  Number a[N][N], v[N][N];
  double largest = 0;
  bool finite = true;
#pragma unroll
  for (int k = 0; k < N * N; ++k) {
    const Complex z = a[k / N][k % N] = matrices[index * N * N + k];
    v[k / N][k % N] = double(k / N == k % N);
    largest = fmax(largest, fmax(fabs(z.re), fabs(z.im)));
    finite = finite && isfinite(z.re) && isfinite(z.im);
  }

  bool rotating = true;
  for (int sweep = 0; finite && rotating && sweep < MOST_SWEEPS; ++sweep) {
    rotating = false;
#pragma unroll
    for (int p = 0; p < N; ++p)
#pragma unroll
      for (int q = p + 1; q < N; ++q) rotating |= eliminate(a, v, p, q, BELOW_ROUNDING * largest);
  }
  sort_by_eigenvalue(a, v);

#pragma unroll
  for (int k = 0; k < N * N; ++k) {
    if (k / N == k % N) values[index * N + k / N] = rotating ? nan("") : real_part(a[k / N][k % N]);
    vectors[index * N * N + k] = rotating ? nan("") * v[k / N][k % N] : v[k / N][k % N];
  }
}
