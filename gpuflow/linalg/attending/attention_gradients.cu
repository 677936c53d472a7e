// The gradients of attention, from the gradient g of its result o. The weights P are worked out again.
//
// With delta = sum(g o) in each row, the scores have the gradient dS = P (g v^T - delta). A first launch owns
// rows of q and g, and gives delta and dq = dS k. A second, BY_KEYS, owns rows of k and v under the
// transposed mask, and gives dk = dS^T q and dv = P^T g. So no two blocks add to the same gradient.
//
// Macros: those of patches.cuh, with KEY_SIZE and VALUE_SIZE equal; BY_KEYS.

#include "patches.cuh"

// A tile is laid out in one way for the scores, and in another for the sums.
struct Stage {
  Keys scored[2][SIDE];
  Values summed[1 + BY_KEYS][SIDE];
};

struct Shared {
  Queries own[2][GROUP];
  Stage stages[STAGES];
};

extern "C" __device__ MemoryNeeds memory_needs = {sizeof(Shared), 0};

// Of a query's row.
struct Statistics {
  Sum largest, share, delta;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention_gradients(long long, Arguments all) {
  Shared& s = *reinterpret_cast<Shared*>(block_memory);
  const int matrix = blockIdx.x / all.groups, warp = threadIdx.x / WARP;
  const Pick pick = all.picks[matrix];
  const Scoring scoring(all, pick);
  const Group group(all, pick);
  const int top = group.top, owned = BY_KEYS ? all.columns : all.rows;
  const long long of_queries = (long long)all.rows * KEY_SIZE, of_keys = (long long)all.columns * KEY_SIZE;
  const Entry *q = all.q + pick.q * of_queries, *g = all.gradient + matrix * of_queries;
  const Entry *k = all.k + pick.k * of_keys, *v = all.v + pick.v * of_keys;
  const Sum* statistics = all.statistics + 2LL * matrix * all.padded_rows;
  Sum* deltas = all.deltas + (long long)matrix * all.padded_rows;
  group.fetch_into(s.own[0], BY_KEYS ? k : q, owned);
  group.fetch_into(s.own[1], BY_KEYS ? v : g, owned);

  Statistics own[2] = {};
  for (int half = 0; !BY_KEYS && half < 2; ++half) {
    const long long row = top + 8 * half;
    const Sum delta = dot<KEY_SIZE>(g + row * KEY_SIZE, all.out + matrix * of_queries + row * KEY_SIZE, row < owned);
    if (row < owned) own[half] = {statistics[row], statistics[all.padded_rows + row], deltas[row] = delta};
  }

  Sum sums[1 + BY_KEYS][PARTS][4] = {}, of_the_slope = 0;
  const auto start_fetching = [&](const Places& places, int number) {
    Stage& stage = s.stages[number];
    places.fetch_into(stage.scored[0], BY_KEYS ? q : k), places.fetch_into(stage.scored[1], BY_KEYS ? g : v);
    places.fetch_into(stage.summed[0], BY_KEYS ? q : k);
    if (BY_KEYS) places.fetch_into(stage.summed[BY_KEYS], g);
  };
  const auto add = [&](const Patch& patch, int number) {
    Stage& stage = s.stages[number];
    Sum products[2][SIDE][2][4] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) add_kept_scores(products[i], s.own[i][warp], stage.scored[i], patch);
#pragma unroll
    for (int t = 0; t < SIDE; ++t) {
      if (!(patch.tiles >> t & 1)) continue;
      Sum weights[2][4], of_scores[2][4];
#pragma unroll
      for (int entry = 0; entry < 8; ++entry) {
        const int half = entry / 4, i = entry % 4, place = 2 * half + i / 2;
        const int row = top + 8 * half, column = patch.column.x[t] * TILE + lane_column() + i;
        const int query = BY_KEYS ? column : row, key = BY_KEYS ? row : column;
        const Statistics its =
            BY_KEYS ? Statistics{statistics[query], statistics[all.padded_rows + query], deltas[query]} : own[half];
        bool is_kept = patch.kept >> 8 * t & 1u << entry;
        const Sum score = scoring.score(products[0][t][i % 2][place], query, key, is_kept);
        const Sum weight = exponential(score - its.largest) * its.share;
        const Sum of_score = is_kept ? weight * (products[1][t][i % 2][place] - its.delta) : 0;
        weights[half][i] = is_kept ? weight : 0, of_scores[half][i] = of_score;
        if (!BY_KEYS && HAS_ALIBI) of_the_slope -= of_score * scoring.distance(query, key);
        if (!BY_KEYS && HAS_BIAS && all.bias_gradient && is_kept)
          atomicAdd(all.bias_gradient + scoring.bias_place(query, key), of_score);
      }
      add_values(sums[0], of_scores, stage.summed[0][t]);
      if (BY_KEYS) add_values(sums[BY_KEYS], weights, stage.summed[BY_KEYS][t]);
    }
  };
  for_each_patch(group.first, group.end, all.patterns, start_fetching, add);

#pragma unroll
  for (int i = 0; i < 4 * PARTS; ++i) sums[0][i / 4][i % 4] *= Sum(all.scale);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (top + 8 * half >= owned) continue;
    const long long first = ((long long)matrix * owned + top + 8 * half) * KEY_SIZE;
    write_row((BY_KEYS ? all.k_gradient : all.q_gradient) + first, sums[0], half);
    if (BY_KEYS) write_row(all.v_gradient + first, sums[BY_KEYS], half);
  }
  if (!BY_KEYS && HAS_ALIBI && all.slopes_gradient) {
    for (int bits = 1; bits < WARP; bits *= 2) of_the_slope += __shfl_xor_sync(~0u, of_the_slope, bits);
    if (threadIdx.x % WARP == 0) atomicAdd(all.slopes_gradient + pick.head, double(of_the_slope));
  }
}
