// softmax(scale q k^T + bias) v over the tiles that a mask keeps, with a running softmax.
//
// One block owns a group of rows of tiles, with a warp for each row. It takes the columns that any of them
// keeps a patch at a time, and a warp skips the products of the tiles that its own row does not keep. With
// two stages, the next patch's keys and values are fetched meanwhile. Those that no row of the group keeps
// arrive as 0. The weights never leave the registers: a lane's quad of scores is just what it must supply
// to the second product.
//
// Macros: those of tile_product.cuh, with ALIGNED for rows that are multiples of 16 bytes; GROUP; SIDE, the
// columns of tiles in a patch; STAGES; KEY_SIZE and VALUE_SIZE, the lengths of a row; KEY_CHUNKS, VALUE_CHUNKS
// and VALUE_STRIDE, those in shared memory; WIDE, the values that a lane reads at once; HAS_BIAS; HAS_ALIBI;
// and BLOCKS, how many should fit on a multiprocessor. kernel.py describes the fields of the structs.

#include "memory.cuh"
#include "tile_product.cuh"

struct Pick { PICK };
struct alignas(16) Span { SPAN };
struct Arguments { ARGUMENTS };

constexpr int PER_CHUNK = 16 / sizeof(Entry);
constexpr int PARTS = VALUE_CHUNKS * PER_CHUNK / 8;  // of a row of the result; each is one product's
using Chunk = Pack<Entry, PER_CHUNK>;
using Four = Pack<int, 4>;

#if BITS == 16
#include "products_16.cuh"
#else
#include "products_wide.cuh"
#endif

constexpr Sum LOG2_E = 1.4426950408889634;
constexpr Sum LOWEST = BITS == 64 ? -1.7976931348623157e308 : -3.4028234663852886e38;
// Scores are in powers of two, unless a bias near the type's lowest number could overflow then.
constexpr Sum UNIT = HAS_BIAS ? 1 : LOG2_E;

__device__ inline Sum hidden() { return -__uint_as_float(0x7f800000); }

__device__ inline Sum exponential(Sum x) {
  if (HAS_BIAS) x *= LOG2_E;
  return BITS == 64 ? exp2(x) : quick_exp2(x);
}

struct Stage {
  Keys keys[SIDE];
  Values values[SIDE];
};

struct Shared {
  Queries queries[GROUP];
  Stage stages[STAGES];
};

extern "C" __device__ MemoryNeeds memory_needs = {sizeof(Shared), 0};

// Starts to fetch the 16 rows of one tile of a matrix, with zeros for those whose bits are not set.
template <class Tile>
__device__ inline void fetch(Tile& rows, const Entry* matrix, int tile, unsigned bits) {
#pragma unroll
  for (int start = 0; start < TILE * Tile::CHUNKS; start += THREADS) {
    const unsigned number = start + threadIdx.x, row = number / Tile::CHUNKS, chunk = number % Tile::CHUNKS;
    if (start + THREADS > TILE * Tile::CHUNKS && row >= TILE) break;
    const int left = Tile::SIZE - int(chunk) * PER_CHUNK;
    const bool is_read = bits & 1u << row && (Tile::SIZE == Tile::CHUNKS * PER_CHUNK || left > 0);
    const Entry* entries = matrix + (row * Tile::SIZE + chunk * PER_CHUNK) + (long long)tile * (TILE * Tile::SIZE);
    Chunk& place = rows.at(Tile::slot(row), chunk);
    if (ALIGNED) copy_or_zero_later(&place, entries, is_read);
    else place = load<PER_CHUNK>(entries, is_read ? (1u << min(left, PER_CHUNK)) - 1 : 0);
  }
}

// Where a patch's keys and values lie.
struct Places {
  Four column, used;

  __device__ Places(const Span& span, int repetition)
      : column(reinterpret_cast<const Four&>(span.column)), used(reinterpret_cast<const Four&>(span.used)) {
#pragma unroll
    for (int t = 0; t < SIDE; ++t) column.x[t] += SIDE * repetition;
  }

  __device__ void fetch_into(Stage& stage, const Entry* keys, const Entry* values) const {
#pragma unroll
    for (int t = 0; t < SIDE; ++t) {
      fetch(stage.keys[t], keys, column.x[t], used.x[t]);
      fetch(stage.values[t], values, column.x[t], used.x[t]);
    }
    close_copy_group();
  }
};

// A patch as one lane sees it.
struct Patch {
  Four column;
  unsigned tiles = 0;   // a bit for each that the warp keeps any of
  unsigned kept = ~0u;  // a bit for each of the lane's entries: by tile, by half, and along its quad
  bool is_whole = true;

  __device__ Patch(const Span& span, int repetition, const Pattern* patterns) : column(Places(span, repetition).column) {
    const Four pattern = reinterpret_cast<const Four&>(span.pattern[threadIdx.x / WARP]);
#pragma unroll
    for (int t = 0; t < SIDE; ++t) {
      is_whole &= pattern.x[t] == WHOLE_PATTERN;
      tiles |= (pattern.x[t] != NO_PATTERN) << t;
    }
    if (is_whole) return;
    kept = 0;
#pragma unroll
    for (int i = 0; i < 2 * SIDE; ++i)
      kept |= (patterns[pattern.x[i / 2]].rows[lane_row() + i % 2 * 8] >> lane_column() & 15u) << 4 * i;
  }
};

// A lane's part of two rows of the result. Index `half` is for the rows lane_row() and 8 below it.
struct Rows {
  int top;  // the first of them, in the matrix
  Sum scale, slope;
  const Sum* bias;
  Sum largest[2] = {LOWEST, LOWEST}, total[2] = {};
  Sum doubt[2] = {};  // NaN once a kept score is not finite
  Sum sums[PARTS][4] = {};

  __device__ void add(Queries& queries, Stage& stage, const Patch& patch, const Arguments& all) {
    Sum products[SIDE][2][4] = {}, scores[SIDE][2][4];
    if (patch.tiles == (1 << SIDE) - 1) {
      add_scores<SIDE>(products, queries, stage.keys);
    } else {
#pragma unroll
      for (int t = 0; t < SIDE; ++t)
        if (patch.tiles >> t & 1) add_scores<1>(products + t, queries, stage.keys + t);
    }
    if (patch.is_whole) score<true>(scores, products, patch, all);
    else score<false>(scores, products, patch, all);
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
  __device__ void score(Sum (&scores)[SIDE][2][4], const Sum (&products)[SIDE][2][4], const Patch& patch,
                        const Arguments& all) {
#pragma unroll
    for (int entry = 0; entry < 8 * SIDE; ++entry) {
      const int t = entry / 8, half = entry / 4 % 2, i = entry % 4;
      const int row = top + 8 * half, column = patch.column.x[t] * TILE + lane_column() + i;
      bool is_kept = IS_WHOLE || patch.kept & 1u << entry;
      Sum found = scale * products[t][i % 2][2 * half + i / 2];
      if (HAS_ALIBI) found -= slope * abs(column - (row + all.columns - all.rows));
      if (HAS_BIAS) {
        const Sum added = is_kept ? bias[row * all.bias_row_stride + column * all.bias_column_stride] : 0;
        is_kept &= added != hidden(), found += added;
      }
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

  __device__ void write(Entry* matrix, int rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (int bits = 1; bits < 4; bits *= 2) total[half] += __shfl_xor_sync(~0u, total[half], bits);
      if (top + 8 * half >= rows) continue;
      rescale(half, total[half] > 0 ? 1 / total[half] : 0);
#pragma unroll
      for (int i = 0; i < 2 * PARTS; ++i) doubt[half] += 0 * sums[i / 2][2 * half + i % 2];
      write_row(matrix + (long long)(top + 8 * half) * VALUE_SIZE, sums, half);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention(long long, Arguments all) {
  Shared& s = *reinterpret_cast<Shared*>(block_memory);
  // Under a causal mask the last rows have the most work, so they start first.
  const int matrix = blockIdx.x / all.groups, group = all.groups - 1 - blockIdx.x % all.groups;
  const Pick pick = all.picks[matrix];
  const int* bounds = all.first_spans + (long long)pick.variant * all.groups + group;
  const Span *span = all.spans + bounds[0], *const end = all.spans + bounds[1];
  const Entry* queries = all.q + (long long)pick.q * all.rows * KEY_SIZE;
  const Entry* keys = all.k + (long long)pick.k * all.columns * KEY_SIZE;
  const Entry* values = all.v + (long long)pick.v * all.columns * VALUE_SIZE;
  Rows rows{(group * GROUP + int(threadIdx.x / WARP)) * TILE + lane_row(), Sum(all.scale * UNIT),
            HAS_ALIBI ? Sum(all.slopes[pick.head] * UNIT) : 0, all.bias + pick.bias * all.bias_size};
  if (span < end) {
#pragma unroll
    for (int row = 0; row < GROUP; ++row) {
      const int tile = group * GROUP + row, height = max(0, min(all.rows - tile * TILE, TILE));
      fetch(s.queries[row], queries, tile, (1u << height) - 1);
    }
    Places(*span, 0).fetch_into(s.stages[0], keys, values);
  }
  for (int repetition = 0, stage = 0; span < end; stage = STAGES - 1 - stage) {
    const Patch patch(*span, repetition, all.patterns);
    if (++repetition == span->repetitions) ++span, repetition = 0;
    const Places next(*span, repetition);  // the list of spans is padded for this
    wait_for_copy_groups<0>();
    __syncthreads();
    if (STAGES == 2 && span < end) next.fetch_into(s.stages[STAGES - 1 - stage], keys, values);
    if (patch.tiles) rows.add(s.queries[threadIdx.x / WARP], s.stages[stage], patch, all);
    if (STAGES == 1) __syncthreads();
    if (STAGES == 1 && span < end) next.fetch_into(s.stages[0], keys, values);
  }
  rows.write(all.out + (long long)matrix * all.rows * VALUE_SIZE, all.rows);
  if (rows.doubt[0] + rows.doubt[1] != 0) all.invalid[matrix] = true;
}
