// Eigenvectors from the triangular form. Each lane finds one alone, and keeps it meanwhile in its
// own part of the empty lower triangle.

#include "eig_work.cuh"

constexpr double LARGEST_ENTRY = 1e60;  // a vector that grows past this is scaled down

// A left vector is a right vector of the triangle mirrored in its antidiagonal, and conjugated.
template <bool IS_LEFT>
__device__ inline int mirrored(int k) {
  return IS_LEFT ? N - 1 - k : k;
}

template <bool IS_LEFT>
__device__ inline Complex triangle(const Work& w, int row, int column) {
  return IS_LEFT ? w.h(N - 1 - column, N - 1 - row) : w.h(row, column);
}

// Entry k < own of the vector for diagonal entry `own`.
__device__ inline Complex& kept(const Work& w, int own, int k) { return w.h(N - 1 - k, N - 1 - own); }

// Solves (T - value) x = 0 upwards, and returns x[own]. The largest entry is about 1.
template <bool IS_LEFT>
__device__ inline double back_substitute(const Work& w, int own) {
  const Complex value = triangle<IS_LEFT>(w, own, own);
  // Equal eigenvalues are moved apart by one rounding.
  const double least_gap = fmax(EPSILON * rough_modulus(value), NEGLIGIBLE);
  double lead = 1, largest = 1;
  for (int i = own - 1; i >= 0; --i) {
    Complex sum = lead * triangle<IS_LEFT>(w, i, own);
    for (int k = i + 1; k < own; ++k)
      sum = plus_product(sum, triangle<IS_LEFT>(w, i, k), kept(w, own, k));
    const Complex gap = value - triangle<IS_LEFT>(w, i, i);
    kept(w, own, i) = sum * reciprocal(rough_modulus(gap) > least_gap ? gap : least_gap);
    largest = fmax(largest, rough_modulus(kept(w, own, i)));
    if (largest > LARGEST_ENTRY || i == 0) {
      const double factor = 1 / largest;
      for (int k = i; k < own; ++k) kept(w, own, k) = factor * kept(w, own, k);
      lead *= factor, largest = 1;
    }
  }
  return lead;
}

// Writes the lane's column of `vectors`, with unit length and its largest entry real and positive.
template <bool IS_LEFT>
__device__ inline void write_eigenvector(const Work& w, int own, double lead, Complex* vectors) {
  Complex* column = vectors + w.lane;
  Complex pivot = 0;
  double total = 0;
  for (int i = 0; i < N; ++i) {
    Complex sum = lead * w.z(i, w.lane);
    for (int k = 0; k < own; ++k) {
      const Complex x = kept(w, own, k);
      sum = plus_product(sum, w.z(i, mirrored<IS_LEFT>(k)), IS_LEFT ? conjugate(x) : x);
    }
    const int power = w.shared.power[i];
    if (power) sum = ldexp(1.0, IS_LEFT ? -power : power) * sum;
    column[w.shared.origin[i] * N] = sum;
    total += squared_modulus(sum);
    // Of nearly equal entries the first, so that rounding does not choose.
    if (NEARLY_LARGEST * squared_modulus(sum) > squared_modulus(pivot)) pivot = sum;
  }
  const Complex turn = conjugate(direction(pivot));
  const bool is_real = !COMPLEX && w.h(w.lane, w.lane).im == 0;
  for (int i = 0; is_real && i < N; ++i) total -= squared_modulus((turn * column[i * N]).im);
  const Complex factor = rsqrt(total) * turn;
  for (int i = 0; i < N; ++i) {
    const Complex entry = factor * column[i * N];
    column[i * N] = is_real ? entry.re : entry;
  }
}

// Finds the lane's vector on one side, and writes it if it is wanted. Returns its length over its
// diagonal entry. The two sides share only that entry, so their product is the condition number.
template <bool IS_LEFT>
__device__ inline double solve_side(const Work& w, bool is_wanted, Complex* vectors) {
  if (w.lane >= N || !(is_wanted || CONDITIONS)) return 1;
  const int own = mirrored<IS_LEFT>(w.lane);
  const double lead = back_substitute<IS_LEFT>(w, own);
  if (is_wanted) write_eigenvector<IS_LEFT>(w, own, lead, vectors);
  double total = lead * lead;
  for (int k = 0; CONDITIONS && k < own; ++k) total += squared_modulus(kept(w, own, k));
  return sqrt(total) / lead;
}
