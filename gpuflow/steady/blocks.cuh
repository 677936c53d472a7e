// The blocks of bands.py, for the kernels that factor and solve them. A block of threads owns one
// matrix. Side 0 has the blocks above the centre, and side 1 the same ones of the adjoint.
//
// Macros: LARGEST, at least the size of any block.

#include "team.cuh"

struct Arguments {
  ARGUMENTS
};

struct Block {
  int first, size;
  __device__ bool has(int unknown) const { return unsigned(unknown - first) < unsigned(size); }
};

// Beyond the last one it is empty.
__device__ inline Block block_at(const Arguments& all, int k) {
  return k < all.blocks ? Block{all.firsts[k], all.firsts[k + 1] - all.firsts[k]} : Block{0, 0};
}

// The centre belongs to side 0, and so does everything if the exponent is real.
__device__ inline Complex* inverse_of(const Arguments& all, long long point, int side, int k) {
  const int own = k > 0 && all.sides > 1 ? side : 0;
  return all.inverses + (point * all.sides + own) * all.squares[all.blocks] + all.squares[k];
}
