// Eigenvalues and eigenvectors of Hermitian matrices of size N <= 4, by cyclic Jacobi rotations.
//
// One thread owns one matrix, in registers. Warps and blocks share nothing. Matrices are row-major;
// eigenvalues come out ascending, with eigenvectors in columns. A matrix that is not finite, or
// does not converge, gives NaN.
//
// Macros: N, and COMPLEX, which is 0 or 1.

constexpr int MOST_SWEEPS = 30;       // six are usual
constexpr double NEGLIGIBLE = 1e-18;  // of the largest entry

#if COMPLEX
using Entry = double2;
__device__ inline double2 load(Entry entry) { return entry; }
__device__ inline Entry stored(double2 z) { return z; }
#else
using Entry = double;
__device__ inline double2 load(Entry entry) { return make_double2(entry, 0); }
__device__ inline Entry stored(double2 z) { return z.x; }
#endif

__device__ inline double2 conjugate(double2 z) { return make_double2(z.x, -z.y); }

template <class T>
__device__ inline void exchange(T& a, T& b) {
  const T old = a;
  a = b;
  b = old;
}

// (p, q) becomes (c p - conj(s) q, s p + c q).
__device__ inline void rotate(double2& p, double2& q, double c, double2 s) {
  const double2 old = p;
  p = make_double2(c * p.x - (s.x * q.x + s.y * q.y), c * p.y - (s.x * q.y - s.y * q.x));
  q = make_double2(c * q.x + (s.x * old.x - s.y * old.y), c * q.y + (s.x * old.y + s.y * old.x));
}

// Zeroes a[p][q], unless it is already below `small`, and says whether it did.
__device__ inline bool eliminate(double2 (&a)[N][N], double2 (&v)[N][N], int p, int q,
                                 double small) {
  const double size = hypot(a[p][q].x, a[p][q].y);
  if (!(size > small)) return false;
  const double ratio = (a[q][q].x / 2 - a[p][p].x / 2) / size;
  const double tangent = copysign(1.0, ratio) / (fabs(ratio) + hypot(1.0, ratio));
  const double c = rhypot(1.0, tangent);
  const double2 s = make_double2(a[p][q].x / size * tangent * c, a[p][q].y / size * tangent * c);
  a[p][p].x -= tangent * size;
  a[q][q].x += tangent * size;
  a[p][q] = a[q][p] = make_double2(0, 0);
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

__device__ inline void sort_by_eigenvalue(double2 (&a)[N][N], double2 (&v)[N][N]) {
#pragma unroll
  for (int pass = 1; pass < N; ++pass)
#pragma unroll
    for (int i = 0; i < N - pass; ++i) {
      if (a[i][i].x <= a[i + 1][i + 1].x) continue;
      exchange(a[i][i].x, a[i + 1][i + 1].x);
#pragma unroll
      for (int k = 0; k < N; ++k) exchange(v[k][i], v[k][i + 1]);
    }
}

extern "C" __global__ void eigh(long long count, const Entry* __restrict__ matrices,
                                double* __restrict__ values, Entry* __restrict__ vectors) {
  const long long index = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (index >= count) return;

  double2 a[N][N], v[N][N];
  double largest = 0;
  bool finite = true;
#pragma unroll
  for (int k = 0; k < N * N; ++k) {
    const double2 z = a[k / N][k % N] = load(matrices[index * N * N + k]);
    v[k / N][k % N] = make_double2(k / N == k % N, 0);
    largest = fmax(largest, fmax(fabs(z.x), fabs(z.y)));
    finite = finite && isfinite(z.x) && isfinite(z.y);
  }

  bool rotating = true;
  for (int sweep = 0; finite && rotating && sweep < MOST_SWEEPS; ++sweep) {
    rotating = false;
#pragma unroll
    for (int p = 0; p < N; ++p)
#pragma unroll
      for (int q = p + 1; q < N; ++q) rotating |= eliminate(a, v, p, q, NEGLIGIBLE * largest);
  }
  sort_by_eigenvalue(a, v);

  const double2 failed = make_double2(nan(""), nan(""));
#pragma unroll
  for (int k = 0; k < N * N; ++k) {
    if (k / N == k % N) values[index * N + k / N] = rotating ? failed.x : a[k / N][k % N].x;
    vectors[index * N * N + k] = stored(rotating ? failed : v[k / N][k % N]);
  }
}
