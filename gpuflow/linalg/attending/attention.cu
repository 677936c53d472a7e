// softmax(scale q k^T + bias) v over the tiles that a mask keeps, with a running softmax.
//
// The weights never leave the registers: a lane's quad of scores is just what it must supply to the second
// product. A row's statistics are its highest score, and the factor that makes its weights add up to 1.
//
// Macros: those of patches.cuh.

#include "patches.cuh"

constexpr Sum LOWEST = BITS == 64 ? -1.7976931348623157e308 : -3.4028234663852886e38;

struct Stage {
  Keys keys[SIDE];
  Values values[SIDE];
};

struct Shared {
  Queries queries[GROUP];
  Stage stages[STAGES];
};

extern "C" __device__ MemoryNeeds memory_needs = {sizeof(Shared), 0};

// A lane's part of two rows of the result. Index `half` is for the rows lane_row() and 8 below it.
struct Rows {
  int top;  // the first of them, in the matrix
  Scoring scoring;
  Sum largest[2] = {LOWEST, LOWEST}, total[2] = {};
  Sum doubt[2] = {};  // NaN once a kept score is not finite
  Sum sums[PARTS][4] = {};

  __device__ void add(Queries& queries, Stage& stage, const Patch& patch) {
    Sum products[SIDE][2][4] = {}, scores[SIDE][2][4];
    add_kept_scores(products, queries, stage.keys, patch);
    if (patch.is_whole) score<true>(scores, products, patch);
    else score<false>(scores, products, patch);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Sum highest = largest[half];
#pragma unroll
      for (int t = 0; t < SIDE; ++t) {
        const Sum(&x)[4] = scores[t][half];
        highest = fmax(highest, fmax(fmax(x[0], x[1]), fmax(x[2], x[3])));
      }
      raise(half, highest);
    }
#pragma unroll
    for (int t = 0; t < SIDE; ++t) {
      if (!(patch.tiles >> t & 1)) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Sum(&x)[4] = scores[t][half];
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = exponential(x[i] - largest[half]);
        total[half] += (x[0] + x[1]) + (x[2] + x[3]);
      }
      add_values(sums, scores[t], stage.values[t]);
    }
  }

  template <bool IS_WHOLE>
  __device__ void score(Sum (&scores)[SIDE][2][4], const Sum (&products)[SIDE][2][4], const Patch& patch) {
#pragma unroll
    for (int entry = 0; entry < 8 * SIDE; ++entry) {
      const int t = entry / 8, half = entry / 4 % 2, i = entry % 4;
      const int row = top + 8 * half, column = patch.column.x[t] * TILE + lane_column() + i;
      bool is_kept = IS_WHOLE || patch.kept & 1u << entry;
      const Sum found = scoring.score(products[t][i % 2][2 * half + i / 2], row, column, is_kept);
      if (is_kept) doubt[half] += 0 * found;
      scores[t][half][i] = is_kept ? found : hidden();
    }
  }

  // Makes the highest of the row's four lanes the score against which its weights are held.
  __device__ void raise(int half, Sum highest) {
    for (int bits = 1; bits < 4; bits *= 2) highest = fmax(highest, __shfl_xor_sync(~0u, highest, bits));
    const Sum factor = exponential(largest[half] - highest);
    largest[half] = highest, total[half] *= factor;
    rescale(half, factor);
  }

  __device__ void rescale(int half, Sum factor) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) sums[part][2 * half] *= factor, sums[part][2 * half + 1] *= factor;
  }

  __device__ void write(Entry* matrix, Sum* statistics, int rows, int padded_rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      total[half] = sum_over_the_quad(total[half]);
      const Sum share = total[half] > 0 ? 1 / total[half] : 0;
      if (statistics && top < padded_rows)
        statistics[top + 8 * half] = largest[half], statistics[padded_rows + top + 8 * half] = share;
      if (top + 8 * half >= rows) continue;
      rescale(half, share);
#pragma unroll
      for (int i = 0; i < 2 * PARTS; ++i) doubt[half] += 0 * sums[i / 2][2 * half + i % 2];
      write_row(matrix + (long long)(top + 8 * half) * VALUE_SIZE, sums, half);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention(long long, Arguments all) {
  Shared& s = *reinterpret_cast<Shared*>(block_memory);
  const int matrix = blockIdx.x / all.groups;
  const Pick pick = all.picks[matrix];
  const Group group(all, pick);
  const Entry* keys = all.k + (long long)pick.k * all.columns * KEY_SIZE;
  const Entry* values = all.v + (long long)pick.v * all.columns * VALUE_SIZE;
  Rows rows{group.top, Scoring(all, pick)};
  group.fetch_into(s.queries, all.q + (long long)pick.q * all.rows * KEY_SIZE, all.rows);
  for_each_patch(
      group.first, group.end, all.patterns,
      [&](const Places& places, int stage) {
        places.fetch_into(s.stages[stage].keys, keys), places.fetch_into(s.stages[stage].values, values);
      },
      [&](const Patch& patch, int stage) { rows.add(s.queries[threadIdx.x / WARP], s.stages[stage], patch); });
  Sum* statistics = all.statistics ? all.statistics + 2LL * matrix * all.padded_rows : nullptr;
  rows.write(all.out + (long long)matrix * all.rows * VALUE_SIZE, statistics, all.rows, all.padded_rows);
  if (all.invalid && rows.doubt[0] + rows.doubt[1] != 0) all.invalid[matrix] = true;
}
