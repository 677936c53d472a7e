// Attention and its gradients in 16 bits for compute capability 9.0, over the same spans as the other kernels.
//
// Four warps own 64 rows, and take a patch of four tiles in one product. The copy engine gathers the tiles
// into stages. Whichever warp is the last to leave a stage starts to refill it, so none ever waits for another
// warpgroup, and the tensor cores serve one while another works out its exponentials.
//
// The passes are those of attention.cu and attention_gradients.cu. A row's first statistic is the binary
// logarithm of the sum of its exponentials, and its second is 0.
//
// Macros: PASS; those of rows.cuh and hopper.cuh; SIZE, of a head; GROUP, the warps; STAGES; BLOCKS.

#include "hopper.cuh"
#include "memory.cuh"
#include "rows.cuh"

enum { CHECKED, FOR_TRAINING, BY_QUERIES, BY_KEYS };

struct Pick { PICK };
struct alignas(16) Span { SPAN };
struct Arguments { ARGUMENTS };
struct Maps { TensorMap q, k, v, gradient; };
using Four = Pack<int, 4>;

constexpr bool IS_FORWARD = PASS < BY_QUERIES;
constexpr int PANELS = SIZE / 64, OWNED = IS_FORWARD ? 1 : 2, RESULTS = PASS == BY_KEYS ? 2 : 1;
constexpr float LOG2_E = 1.4426950408889634, LOWEST = -3.4028234663852886e38;
// Beyond this, the rounding of a row's highest score could take its weights out of the range of 16 bits.
constexpr float LARGEST_SCORE = 1 << 26;

struct Shared {
  Panel own[GROUP / 4][OWNED][PANELS], stages[STAGES][2][PANELS];
  Arrival own_arrival, arrivals[STAGES];
  unsigned departures[STAGES];
};

// The block's memory is not aligned as a panel must be.
extern "C" __device__ MemoryNeeds memory_needs = {sizeof(Shared::own) + sizeof(Shared::stages) + 1024 + 128, 0};

// A place in a group's list of patches.
struct Cursor {
  const Span* span;
  int repetition = 0;

  __device__ void advance(const Span* end) {
    if (span < end && ++repetition == span->repetitions) ++span, repetition = 0;
  }
};

// The entries of a patch that a lane has, and which of them are kept.
struct Kept {
  unsigned bits[4];
  bool is_whole = true;

  __device__ Kept(const Span& span, const Pattern* patterns) {
    const Four pattern = reinterpret_cast<const Four&>(span.pattern[threadIdx.x / WARP]);
#pragma unroll
    for (int t = 0; t < 4; ++t) is_whole &= pattern.x[t] == WHOLE_PATTERN;
    if (is_whole) return;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const unsigned short* rows = patterns[pattern.x[t]].rows + lane_row();
      bits[t] = (rows[0] | unsigned(rows[8]) << 16) >> threadIdx.x % 4 * 2;
    }
  }

  __device__ bool operator[](int i) const { return bits[i / 8] & 1u << (i / 2 % 2 * 16 + i / 4 % 2 * 8 + i % 2); }

  __device__ void fill_hidden(Sums& sums, float value) const {
    if (is_whole) return;
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[i] = (*this)[i] ? sums[i] : value;
  }
};

__device__ inline void pair_up(Pairs& pairs, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < 16; ++i) pairs[i] = rounded_pair(sums[2 * i], sums[2 * i + 1]);
}

// A tile is copied whole, but a row of it that the group does not use may be NaN.
__device__ inline void clear_unused(Panel (&stage)[2][PANELS], const Span& span) {
  const int row = threadIdx.x % 64, used = span.used[row / TILE];
  if (used && !(used >> row % TILE & 1)) {
#pragma unroll
    for (int i = 0; i < 8 * PANELS; ++i) stage[threadIdx.x / 64 % 2][i / 8].chunks[row][i % 8] = {};
  }
  publish_shared_writes();
  sync_warpgroup(threadIdx.x / 128);
}

// Through the warp's own rows of a panel that is no longer needed, so that whole lines are written.
__device__ inline void write_rows(Entry* matrix, int top, int rows, Sums (&sums)[PANELS], const float (&factors)[2],
                                  Panel (&panels)[PANELS]) {
  const int lane = threadIdx.x % WARP, first = threadIdx.x / WARP % 4 * TILE;
#pragma unroll
  for (int i = 0; i < 16 * PANELS; ++i) {
    const float *pair = sums[i / 16] + i % 16 * 2, factor = factors[i % 2];
    uint4& chunk = panels[i / 16].at(first + lane_row() + i % 2 * 8, i % 16 / 2);
    reinterpret_cast<unsigned*>(&chunk)[lane % 4] = rounded_pair(pair[0] * factor, pair[1] * factor);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4 * PANELS; ++i) {
    const int row = (i * WARP + lane) / (8 * PANELS), chunk = lane % (8 * PANELS);
    uint4* line = reinterpret_cast<uint4*>(matrix + (long long)(top + row) * SIZE);
    if (top + row < rows) line[chunk] = panels[chunk / 8].at(first + row, chunk % 8);
  }
}

// The running softmax of a lane's two rows.
struct Softmax {
  float largest[2] = {LOWEST, LOWEST}, total[2] = {}, doubt = 0;

  // From products to weights. The sums so far are brought to the same highest score.
  __device__ void weigh(Sums& x, const Kept& kept, float scale, Sums (&sums)[PANELS]) {
    if (PASS == CHECKED) check(x, kept);
    kept.fill_hidden(x, -__uint_as_float(0x7f800000));
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = x[2 * half], sum = 0;
#pragma unroll
      for (int i = 1; i < 16; ++i) highest = fmaxf(highest, x[i / 2 * 4 + 2 * half + i % 2]);
      for (int bits = 1; bits < 4; bits *= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, bits));
      // Weights of up to 2^8 are as accurate, so the sums need rescaling only after a larger rise.
      highest = highest * scale > largest[half] + 8 ? highest * scale : largest[half];
      factors[half] = quick_exp2(largest[half] - highest), largest[half] = highest;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& own = x[i / 2 * 4 + 2 * half + i % 2];
        sum += own = quick_exp2(own * scale - highest);
      }
      total[half] = total[half] * factors[half] + sum;
    }
    if (!__any_sync(~0u, factors[0] != 1 || factors[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < 32 * PANELS; ++i) sums[i / 32][i % 32] *= factors[i / 2 % 2];
  }

  // A score of -inf would pass unseen. It comes from a whole row or column, so few entries need a look.
  __device__ void check(const Sums& x, const Kept& kept) {
    if (kept.is_whole) {
#pragma unroll
      for (int i = 0; i < 17; ++i) doubt += 0 * x[i < 16 ? i / 2 * 4 + i % 2 : 2];
    } else {
#pragma unroll
      for (int i = 0; i < 32; ++i) doubt += 0 * (kept[i] ? x[i] : 0);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    attention_hopper(long long, const __grid_constant__ Maps maps, Arguments all) {
  char* const memory = reinterpret_cast<char*>(block_memory);
  Shared& s = *reinterpret_cast<Shared*>(memory + (-shared_address(memory) & 1023));
  const int lane = threadIdx.x % WARP, warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
  // A band of matrices shares the cache. The groups with the most work start first in all of them.
  const int in_band = blockIdx.x % (all.band * all.groups), first = (blockIdx.x - in_band) / all.groups;
  const int band = min(all.band, int(gridDim.x) / all.groups - first), matrix = first + in_band % band;
  const Pick& pick = all.picks[matrix];
  const long long group = (long long)pick.variant * all.groups + in_band / band;
  const int top = all.members[group * GROUP + warp] * TILE, owned = PASS == BY_KEYS ? all.columns : all.rows;

  const auto copy = [&](Arrival& arrival, bool is_of_queries, int which, Panel& panel, int t, int row, int column) {
    const TensorMap& map = is_of_queries ? (which ? maps.gradient : maps.q) : (which ? maps.v : maps.k);
    const int number = is_of_queries ? (which ? matrix : pick.q) : (which ? pick.v : pick.k);
    arrival.copy(panel.chunks[t * TILE], map, number, row, column);
  };
  const auto refill = [&](int stage, const Cursor& place) {
    if (lane == 0) s.arrivals[stage].announce(sizeof s.stages[0]);
    __syncwarp();
    if (lane < 8 * PANELS) {
      const int t = lane % 4, which = lane / 4 % 2, panel = lane / 8;
      const int row = place.span->used[t] ? (place.span->column[t] + 4 * place.repetition) * TILE : -TILE;
      copy(s.arrivals[stage], PASS == BY_KEYS, which, s.stages[stage][which][panel], t, row, 64 * panel);
    }
    __syncwarp();
  };

  if (threadIdx.x == 0) {
    s.own_arrival.reset();
    for (int stage = 0; stage < STAGES; ++stage) s.arrivals[stage].reset(), s.departures[stage] = 0;
    publish_shared_writes();
    s.own_arrival.announce(sizeof s.own);
  }
  const int* bounds = all.first_spans + group;
  const Span* const end = all.spans + bounds[1];
  Cursor here{all.spans + bounds[0]}, ahead = here;
  __syncthreads();
  if (lane < OWNED * PANELS) {
    const int which = lane / PANELS, panel = lane % PANELS;
    copy(s.own_arrival, PASS != BY_KEYS, which, s.own[warp / 4][which][panel], warp % 4, top, 64 * panel);
  }
  __syncwarp();
  for (int stage = 0; stage < STAGES; ++stage, ahead.advance(end))
    if (warp == stage && ahead.span < end) refill(stage, ahead);

  float* const logarithms = all.statistics + 2LL * matrix * all.padded_rows;
  float* const deltas = all.deltas + (long long)matrix * all.padded_rows;
  float own_logarithm[2] = {}, own_delta[2] = {};
#pragma unroll
  for (int half = 0; PASS == BY_QUERIES && half < 2; ++half) {
    const int row = top + lane_row() + 8 * half;
    const long long start = ((long long)matrix * all.rows + row) * SIZE;
    own_delta[half] = dot<SIZE>(all.gradient + start, all.out + start, row < owned);
    if (row < owned) own_logarithm[half] = logarithms[row], deltas[row] = own_delta[half];
  }

  const float scale = float(all.scale) * LOG2_E;
  Panel(&own)[OWNED][PANELS] = s.own[warp / 4];
  Sums sums[RESULTS][PANELS] = {};
  Softmax softmax;
  s.own_arrival.wait(0);
  for (int number = 0; here.span < end; ++number, here.advance(end), ahead.advance(end)) {
    const int stage = number % STAGES;
    const Span& span = *here.span;
    const bool is_taken = GROUP == 4 || span.takers >> warp / 4 & 1, has_gaps = span.has_gaps;
    s.arrivals[stage].wait(number / STAGES);
    if (is_taken) {
      Panel(&tiles)[2][PANELS] = s.stages[stage];
      if (has_gaps) clear_unused(tiles, span);
      Sums products[OWNED];
      begin_products();
#pragma unroll
      for (int i = 0; i < OWNED; ++i) start_product_of_rows(products[i], own[i], tiles[i]), close_product_group();
      const Kept kept(span, all.patterns);
      Sums &weights = products[0], &of_scores = products[OWNED - 1];
      wait_for_product_groups<OWNED - 1>();
      pin(weights);
      Pairs factors[RESULTS];
      if constexpr (IS_FORWARD) {
        softmax.weigh(weights, kept, scale, sums[0]);
      } else {
        // BY_KEYS has the queries along its columns.
        const auto of_query = [&](const float* table, const float(&of_rows)[2], int i) {
          if (PASS == BY_QUERIES) return of_rows[i / 2 % 2];
          const int start = (span.column[i / 8] + 4 * here.repetition) * TILE + i / 4 % 2 * 8 + lane % 4 * 2;
          const float2 pair = __ldg(reinterpret_cast<const float2*>(table + start));
          return i % 2 ? pair.y : pair.x;
        };
#pragma unroll
        for (int i = 0; i < 32; ++i) weights[i] = quick_exp2(weights[i] * scale - of_query(logarithms, own_logarithm, i));
        wait_for_product_groups<0>();
        pin(of_scores);
#pragma unroll
        for (int i = 0; i < 32; ++i) of_scores[i] = weights[i] * (of_scores[i] - of_query(deltas, own_delta, i));
        kept.fill_hidden(of_scores, 0);
        if (PASS == BY_KEYS) kept.fill_hidden(weights, 0), pair_up(factors[RESULTS - 1], weights);
      }
      pair_up(factors[0], of_scores);
#pragma unroll
      for (int i = 0; i < RESULTS * PANELS; ++i) pin(sums[i / PANELS][i % PANELS]);
      begin_products();
#pragma unroll
      for (int i = 0; i < RESULTS * PANELS; ++i)
        start_adding_product(sums[i / PANELS][i % PANELS], factors[i / PANELS], tiles[IS_FORWARD + i / PANELS][i % PANELS]);
      close_product_group();
      wait_for_product_groups<0>();
#pragma unroll
      for (int i = 0; i < RESULTS * PANELS; ++i) pin(sums[i / PANELS][i % PANELS]);
    }
    if (ahead.span < end) {
      const unsigned earlier = lane == 0 ? atomicAdd(s.departures + stage, 1) : 0;
      if (__shfl_sync(~0u, earlier, 0) % GROUP == GROUP - 1) refill(stage, ahead);
    }
  }

  float factors[2] = {float(all.scale), float(all.scale)};
#pragma unroll
  for (int half = 0; IS_FORWARD && half < 2; ++half) {
    const float total = sum_over_the_quad(softmax.total[half]);
    const int row = top + lane_row() + 8 * half;
    factors[half] = total == 0 ? 0 : fabsf(softmax.largest[half]) < LARGEST_SCORE ? 1 / total : nanf("");
    if (PASS == FOR_TRAINING && top < all.padded_rows)
      logarithms[row] = softmax.largest[half] + log2f(total), logarithms[all.padded_rows + row] = 0;
  }
  const long long start = (long long)matrix * owned * SIZE;
  Entry* const result = IS_FORWARD ? all.out : PASS == BY_KEYS ? all.k_gradient : all.q_gradient;
  sync_warpgroup(warp / 4);
  write_rows(result + start, top, owned, sums[0], factors, own[0]);
  if (PASS == BY_KEYS) write_rows(all.v_gradient + start, top, owned, sums[RESULTS - 1], {1, 1}, own[OWNED - 1]);
  if (PASS == CHECKED) {
#pragma unroll
    for (int i = 0; i < 32 * PANELS; ++i) softmax.doubt += 0 * sums[0][i / 32][i % 32];
    if (softmax.doubt + 0 * (factors[0] + factors[1]) != 0) all.invalid[matrix] = true;
  }
}
