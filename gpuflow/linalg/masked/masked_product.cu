// scale * (a b) on the tiles that a mask keeps, and 0 on the other tiles that the result holds.
//
// One block owns one patch: where four neighbouring rows of tiles cross up to four columns of tiles, which
// may be any. Warp w owns the patch's row w. For each term it brings its own tile of a, and the tile of b
// for column w, to shared memory, several terms ahead. Hidden entries arrive there as 0. Lane l supplies
// columns 2 (l / 4) and the next of b to one product each, and so ends up with a quad of the result.
//
// Macros: those of tiles.cuh; SIDE; STAGES; BLOCKS; OUT_BITS; and, each 0 or 1, TRANSPOSED, whether b is held as (n, k), and
// A_IS_MASKED and B_IS_MASKED, whether their patterns are needed.

#include "memory.cuh"
#include "tile_product.cuh"

struct Pick { PICK };
struct alignas(16) Patch { PATCH };
struct alignas(16) Term { TERM };

// Quad l of each half is lane l's.
struct Tile {
  Quad halves[2][32];
};

struct Stage {
  Tile a[SIDE], b[SIDE];
};

extern "C" __device__ MemoryNeeds memory_needs = {STAGES * sizeof(Stage), 0};

#if OUT_BITS == 16
using Out = Half;
__device__ inline Out rounded(Sum x) { return half_bits(x); }
__device__ inline bool fits(Sum x) { return fabsf(x) < 65520; }
#else
using Out = Sum;
__device__ inline Out rounded(Sum x) { return x; }
__device__ inline bool fits(Sum x) { return isfinite(x); }
#endif

__device__ inline void stage_quad(Quad& place, const Entry* entries, unsigned bits) {
  if (ALIGNED && (bits & 15) == 15) copy_later<sizeof(Quad)>(&place, entries);
  else place = load<4>(entries, bits);
}

// Where a quad of a tile of b is kept, so that reading it as below meets no bank conflict.
__device__ inline unsigned b_place(unsigned row, unsigned quad) {
  return TRANSPOSED ? row % 2 * 32 + row / 2 * 4 + quad : row % 4 * 16 + row / 4 * 4 + (quad ^ row / 8 * 2);
}

// A lane's part in bringing one operand's tiles to shared memory: a quad in each of two rows. Addresses
// cost as many instructions as the products do, so whatever stays the same is worked out once.
template <bool IS_MASKED, int ROWS_APART>
struct Fetcher {
  unsigned row, place;
  const Entry* quads[2];

  __device__ Fetcher(const Entry* matrix, int stride, unsigned row, unsigned place) : row(row), place(place) {
#pragma unroll
    for (int half = 0; half < 2; ++half) quads[half] = matrix + (row + ROWS_APART * half) * stride + lane_column();
  }

  __device__ void bring(Tile& tile, unsigned offset, const Pattern& pattern) const {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      stage_quad(tile.halves[half][place], quads[half] + offset,
                 IS_MASKED ? pattern.rows[row + ROWS_APART * half] >> lane_column() : ~0u);
  }
};

// The lane's terms of its two columns.
__device__ inline void read_b(Quad (&quads)[2], const Tile& tile) {
  if (TRANSPOSED) {
    quads[0] = tile.halves[0][threadIdx.x % 32], quads[1] = tile.halves[1][threadIdx.x % 32];
    return;
  }
  const auto* pairs = reinterpret_cast<const Pack<Entry, 2>*>(&tile);
  pairs += 2 * b_place(lane_column(), lane_row() / 2) + lane_row() % 2;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Pack<Entry, 2> pair = pairs[2 * b_place(i, 0)];
    quads[0].x[i] = pair.x[0], quads[1].x[i] = pair.x[1];
  }
}

// Returns whether the kept entries are finite.
template <bool IS_WHOLE>
__device__ inline bool write_tile(Out* tile, int stride, int height, int width, const Sum (&sums)[2][4],
                                  Sum scale, const Pattern& pattern) {
  bool is_finite = true;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row() + 8 * half;
    const unsigned kept = IS_WHOLE ? ~0u : pattern.rows[row] >> lane_column();
    Pack<Out, 4> quad;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Sum value = kept >> i & 1 ? scale * sums[i % 2][2 * half + i / 2] : 0;
      is_finite &= fits(value);
      quad.x[i] = rounded(value);
    }
    const unsigned inside = row < height ? ((1u << min(width, TILE)) - 1) >> lane_column() : 0;
    store(tile + row * stride + lane_column(), quad, IS_WHOLE ? ~0u : inside);
  }
  return is_finite;
}

struct Arguments { ARGUMENTS };

// One load fetches a warp's row of a patch's table.
__device__ inline Pack<int, SIDE> own_row(const int (&table)[SIDE][SIDE]) {
  return *reinterpret_cast<const Pack<int, SIDE>*>(table[threadIdx.x / WARP]);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) masked_product(long long, Arguments all) {
  Stage* stages = reinterpret_cast<Stage*>(block_memory);
  const int warp = threadIdx.x / WARP, matrix = blockIdx.x / all.patches_each;
  const Pick pick = all.picks[matrix];
  const Patch& patch = all.patches[(long long)pick.variant * all.patches_each + blockIdx.x % all.patches_each];
  const Pack<int, SIDE> own = own_row(patch.pattern);
  const int count = patch.end_term - patch.first_term, own_column = patch.column[warp];
  const bool needs_a = own.x[0] | own.x[1] | own.x[2] | own.x[3], brings_b = warp < patch.kept;
  const bool keeps_all = !B_IS_MASKED && own.x[0] && own.x[1] && own.x[2] && own.x[3];
  const unsigned b_row = TRANSPOSED ? 2 * lane_row() : lane_row() % 4 * 4 + lane_row() / 4;
  const Fetcher<A_IS_MASKED, 8> a(all.a + (long long)pick.a * all.a_size, all.a_stride, lane_row(), threadIdx.x % WARP);
  const Fetcher<B_IS_MASKED, TRANSPOSED ? 1 : 2> b(
      all.b + (long long)pick.b * all.b_size + TILE * own_column * (TRANSPOSED ? all.b_stride : 1), all.b_stride,
      b_row, b_place(b_row, threadIdx.x % 4));
  const Term* terms = all.terms + (long long)patch.first_term * SIDE + warp;
  const int* b_table = all.b_table + (long long)pick.variant * all.b_tiles;
  const auto b_pattern = [&](int inner, int column) {
    return B_IS_MASKED ? b_table[inner * all.tile_columns + column] : WHOLE_PATTERN;
  };
  const auto bring = [&](int number, Term term) {
    Stage& stage = stages[unsigned(number) % STAGES];
    if (number < count && needs_a && term.pattern != NO_PATTERN)
      a.bring(stage.a[warp], term.offset, all.a_patterns[term.pattern]);
    if (number < count && brings_b)
      b.bring(stage.b[warp], TILE * term.inner * (TRANSPOSED ? 1 : all.b_stride),
              all.b_patterns[b_pattern(term.inner, own_column)]);
    close_copy_group();
  };

  // The list of terms is padded, so looking past a patch's last one is safe.
  Term first[STAGES];
#pragma unroll
  for (int number = 0; number < STAGES; ++number) first[number] = terms[number * SIDE];
#pragma unroll
  for (int number = 0; number < STAGES; ++number) bring(number, first[number]);
  Sum sums[SIDE][2][4] = {};
  for (int number = 0; number < count; ++number) {
    const Term term = terms[number * SIDE], later = terms[(number + STAGES) * SIDE];
    const Stage& stage = stages[unsigned(number) % STAGES];
    wait_for_copy_groups<STAGES - 1>();
    __syncthreads();
    if (needs_a && term.pattern != NO_PATTERN) {
      const Operand top(stage.a[warp].halves[0][threadIdx.x % 32]);
      const Operand bottom(stage.a[warp].halves[1][threadIdx.x % 32]);
      const auto multiply = [&](int t) {
        Quad columns[2];
        read_b(columns, stage.b[t]);
        multiply_add(sums[t][0], top, bottom, columns[0]);
        multiply_add(sums[t][1], top, bottom, columns[1]);
      };
      // Without a branch between them, the products of the four tiles overlap.
      if (keeps_all) {
#pragma unroll
        for (int t = 0; t < SIDE; ++t) multiply(t);
      } else {
#pragma unroll
        for (int t = 0; t < SIDE; ++t)
          if (own.x[t] != NO_PATTERN && b_pattern(term.inner, patch.column[t]) != NO_PATTERN) multiply(t);
      }
    }
    if (number + STAGES < count) __syncthreads(), bring(number + STAGES, later);
    else close_copy_group();
  }

  const Pack<int, SIDE> offset = own_row(patch.offset);
  const int height = all.out_rows - TILE * (patch.row + warp);
  bool is_finite = true;
#pragma unroll
  for (int t = 0; t < SIDE; ++t) {
    if (offset.x[t] < 0) continue;
    Out* tile = all.out + (long long)matrix * all.out_size + offset.x[t];
    const Pattern& kept = all.patterns[own.x[t]];
    is_finite &= own.x[t] == WHOLE_PATTERN
                     ? write_tile<true>(tile, all.out_stride, TILE, TILE, sums[t], all.scale, kept)
                     : write_tile<false>(tile, all.out_stride, height, all.out_columns - TILE * patch.column[t],
                                         sums[t], all.scale, kept);
  }
  if (!is_finite) all.invalid[matrix] = true;
}
