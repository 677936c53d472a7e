// QR sweeps on a real bidiagonal matrix of size N, in one thread.

#include "rotations.cuh"

struct Bidiagonal {
  double diagonal[N], above[N];
};

// Entry k of each acts on columns k and k + 1: of U, and of V.
struct Rotations {
  Rotation left[N], right[N];
};

// Of the triangle [[a, b], [0, c]], without cancellation.
__device__ inline double smaller_singular_value(double a, double b, double c) {
  a = fabs(a), c = fabs(c);
  return 2 * a * c / (sqrt((a + c) * (a + c) + b * b) + sqrt((a - c) * (a - c) + b * b));
}

__device__ inline void shifted_sweep(Bidiagonal& b, Range block, Rotations& rotations) {
  double *const d = b.diagonal, *const e = b.above;
  const double shift = smaller_singular_value(d[block.last - 1], e[block.last - 1], d[block.last]);
  double diagonal = d[block.first], above = e[block.first], length;
  double lead = (fabs(diagonal) - shift) * (fabs(diagonal) + shift), bulge = diagonal * above;
  for (int k = block.first; k < block.last; ++k) {
    const double next_diagonal = d[k + 1], next_above = k + 1 < block.last ? e[k + 1] : 0;
    const Rotation right = rotations.right[k] = rotation_of(lead, bulge, length);
    if (k > block.first) e[k - 1] = length;
    const double upper = right.c * above - right.s * diagonal, lower = right.c * next_diagonal;
    const Rotation left = rotations.left[k] =
        rotation_of(right.c * diagonal + right.s * above, right.s * next_diagonal, d[k]);
    lead = left.c * upper + left.s * lower, diagonal = left.c * lower - left.s * upper;
    bulge = left.s * next_above, above = left.c * next_above;
  }
  e[block.last - 1] = lead, d[block.last] = diagonal;
}

// Demmel and Kahan's sweep. It moves a zero on the diagonal to the end, and splits it off.
__device__ inline void unshifted_sweep(Bidiagonal& b, Range block, Rotations& rotations) {
  double *const d = b.diagonal, *const e = b.above;
  Rotation left{1, 0}, right{1, 0};
  for (int k = block.first; k < block.last; ++k) {
    double length;
    right = rotations.right[k] = rotation_of(right.c * d[k], e[k], length);
    if (k > block.first) e[k - 1] = left.s * length;
    left = rotations.left[k] = rotation_of(left.c * length, right.s * d[k + 1], d[k]);
  }
  const double rest = right.c * d[block.last];
  e[block.last - 1] = left.s * rest, d[block.last] = left.c * rest;
}

struct Iteration {
  static constexpr int PATIENCE = 8;  // sweeps without a new value, after which more is negligible
  static constexpr int MOST_SWEEPS = 100;
  double rounding = 0;
  int last = N - 1, sweeps = 0;

  __device__ Iteration(const Bidiagonal& b) {
    for (int k = 0; k < N; ++k)
      rounding = fmax(rounding, EPSILON * fmax(fabs(b.diagonal[k]), k ? fabs(b.above[k - 1]) : 0));
  }

  // Sweeps the last block that is not diagonal yet, and returns it. At the end that is row 0 alone, and
  // on giving up another row.
  __device__ Range sweep(Bidiagonal& b, Rotations& rotations) {
    const double negligible = rounding * (1 + ++sweeps / PATIENCE);
    while (last > 0 && fabs(b.above[last - 1]) <= negligible) --last, sweeps = 0;
    if (last == 0 || sweeps > MOST_SWEEPS) return {last, last};
    bool is_singular = false;
    int first = last;
    for (;; --first) {
      if (fabs(b.diagonal[first]) <= rounding) b.diagonal[first] = 0, is_singular = true;
      if (first == 0 || fabs(b.above[first - 1]) <= rounding) break;
    }
    if (first > 0) b.above[first - 1] = 0;
    if (is_singular) unshifted_sweep(b, {first, last}, rotations);
    else shifted_sweep(b, {first, last}, rotations);
    return {first, last};
  }
};

// From the signs of the pivots of [[0, B], [B^T, 0]] - x, which is tridiagonal in another order.
__device__ inline int values_above(const Bidiagonal& b, double x) {
  if (x <= 0) return N;
  int count = 0;
  double pivot = -x;
  for (int k = 0; k < 2 * N - 1; ++k) {
    const double link = k % 2 ? b.above[k / 2] : b.diagonal[k / 2];
    pivot = -x - link * link / pivot;
    if (fabs(pivot) < NEGLIGIBLE) pivot = -NEGLIGIBLE;
    count += pivot > 0;
  }
  return count;
}

// Every sweep adds to a value's error, up to dozens of roundings. Bisection on the matrix from before
// the sweeps removes that. A value that is right already, an exact or a tiny one too, is kept.
__device__ inline double polished(const Bidiagonal& b, int rank, double value, double rounding) {
  constexpr int MOST_ROUNDINGS = 1024;
  if (values_above(b, value - rounding) > rank && values_above(b, value + rounding) <= rank) return value;
  for (int step = MOST_ROUNDINGS; step; step /= 2)
    value += (values_above(b, value) > rank ? step : -step) * rounding / 2;
  return fmax(value, 0.0);
}
