// Replaces each row's kept entries by their softmax. The others are 0, and stay so.
//
// One warp owns one row of tiles, and four lanes share each row of entries.
//
// Macros: those of tiles.cuh, with BITS 32 or 64.

#include "tiles.cuh"

struct Pick { PICK };
struct alignas(8) KeptTile { KEPT_TILE };
struct Arguments { ARGUMENTS };

// The sum of exp(x - largest) over some entries.
struct Total {
  Sum largest = BITS == 64 ? Sum(-1.7976931348623157e308) : Sum(-3.4028234e38f), sum = 0;

  __device__ void raise(Sum value) {
    if (value > largest) sum *= exp(largest - value), largest = value;
  }
};

extern "C" __global__ void masked_softmax(long long count, Arguments all) {
  const long long warp = blockIdx.x * (long long)(THREADS / WARP) + threadIdx.x / WARP;
  if (warp >= count) return;
  const long long matrix = warp / all.tile_rows, variant = all.picks[matrix].variant;
  const KeptTile* tiles = all.tiles + (variant * all.tile_rows + warp % all.tile_rows) * all.row_length;
  for (int row = lane_row(); row < TILE; row += TILE / 2) {
    Entry* own = all.scores + matrix * all.size + row * all.stride + lane_column();
    Total total;
    for (const KeptTile* tile = tiles; tile->pattern != NO_PATTERN; ++tile) {
      const unsigned kept = all.patterns[tile->pattern].rows[row] >> lane_column();
      const Quad quad = load<4>(own + tile->offset, kept);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (kept >> i & 1) total.raise(quad.x[i]), total.sum += exp(quad.x[i] - total.largest);
    }
    for (int bits = 1; bits < 4; bits *= 2) total.raise(__shfl_xor_sync(~0u, total.largest, bits));
    for (int bits = 1; bits < 4; bits *= 2) total.sum += __shfl_xor_sync(~0u, total.sum, bits);
    const Sum factor = 1 / total.sum;
    for (const KeptTile* tile = tiles; tile->pattern != NO_PATTERN; ++tile) {
      const unsigned kept = all.patterns[tile->pattern].rows[row] >> lane_column();
      Quad quad = load<4>(own + tile->offset, kept);
#pragma unroll
      for (int i = 0; i < 4; ++i) quad.x[i] = kept >> i & 1 ? factor * exp(quad.x[i] - total.largest) : 0;
      store(own + tile->offset, quad, kept);
    }
  }
}
