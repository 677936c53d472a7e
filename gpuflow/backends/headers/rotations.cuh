// Plane rotations: one thread finds a sweep of them, and then each applies them to its rows.

#include "complex.cuh"

// Some neighbouring rows or columns, both ends included.
struct Range {
  int first, last;
};

// The unitary matrix [[conj(c), conj(s)], [-s, c]].
template <class T>
struct alignas(16) PlaneRotation {
  T c, s;
};
using Rotation = PlaneRotation<double>;

// The rotation that takes (x, y) to (length, 0).
__device__ inline Rotation rotation_of(double x, double y, double& length) {
  const double square = x * x + y * y;
  const bool is_zero = square <= NEGLIGIBLE * NEGLIGIBLE;
  const double inverse = rsqrt(is_zero ? 1 : square);
  length = is_zero ? 0 : square * inverse;
  return {is_zero ? 1 : x * inverse, y * inverse};
}

template <class Entry, class T>
__device__ inline void rotate(Entry& x, Entry& y, PlaneRotation<T> g) {
  const Entry old = x;
  x = plus_product(conjugate(g.c) * x, conjugate(g.s), y);
  y = plus_product(g.c * y, -g.s, old);
}

// Multiplies a row by the adjoint of each rotation in turn; rotation k acts on entries k and k + 1.
// Each entry is loaded and stored once, and several are loaded before any is stored.
template <int STEP, class Entry, class T>
__device__ inline void rotate_row(Entry* row, const PlaneRotation<T>* rotations, Range block) {
  constexpr int AHEAD = 64 / sizeof(T);
  Entry carried = row[block.first * STEP];
  for (int k = block.first; k < block.last; k += AHEAD) {
    Entry next[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) next[i] = row[min(k + i + 1, block.last) * STEP];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      if (k + i >= block.last) break;
      const PlaneRotation<T> g = rotations[k + i];
      rotate(carried, next[i], PlaneRotation<T>{conjugate(g.c), conjugate(g.s)});
      row[(k + i) * STEP] = carried;
      carried = next[i];
    }
  }
  row[block.last * STEP] = carried;
}
