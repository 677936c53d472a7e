// Real plane rotations: one thread finds a sweep of them, and then each applies them to its rows.

struct Block {
  int first, last;
};

// It takes (x, y) to (c x + s y, c y - s x).
struct alignas(16) Rotation {
  double c, s;
};

// The rotation that takes (x, y) to (length, 0).
__device__ inline Rotation rotation_of(double x, double y, double& length) {
  const double square = x * x + y * y;
  const bool is_zero = square <= NEGLIGIBLE * NEGLIGIBLE;
  const double inverse = rsqrt(is_zero ? 1 : square);
  length = is_zero ? 0 : square * inverse;
  return {is_zero ? 1 : x * inverse, y * inverse};
}

// Rotation k acts on entries k and k + 1. Each entry is loaded and stored once, and several are
// loaded before any is stored.
template <int STEP, class Number>
__device__ inline void rotate_row(Number* row, const Rotation* rotations, Block block) {
  constexpr int AHEAD = 8;
  Number carried = row[block.first * STEP];
  for (int k = block.first; k < block.last; k += AHEAD) {
    Number next[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) next[i] = row[min(k + i + 1, block.last) * STEP];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      if (k + i >= block.last) break;
      const Rotation g = rotations[k + i];
      row[(k + i) * STEP] = g.c * carried + g.s * next[i];
      carried = g.c * next[i] - g.s * carried;
    }
  }
  row[block.last * STEP] = carried;
}
