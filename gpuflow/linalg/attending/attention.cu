// softmax(scale q k^T + bias) v over the tiles that a mask keeps, with a running softmax.
//
// One block owns a group of rows of tiles, with a warp for each row. It takes the columns that any of them
// keeps a patch at a time, and a warp skips the tiles that its own row does not keep. A patch's values are
// fetched while its scores are computed, and the next patch's keys while the values are added up. Keys and
// values that no row of the group keeps arrive as 0. The weights never leave the registers: a lane's quad of
// scores is just what it must supply to the second product.
//
// Macros: those of tile_product.cuh, with ALIGNED for rows that are multiples of 16 bytes; GROUP; SIDE, the
// columns of tiles in a patch; KEY_SIZE and VALUE_SIZE, the lengths of a row; KEY_CHUNKS, VALUE_CHUNKS and
// VALUE_STRIDE, those in shared memory; WIDE, the values that a lane reads at once; HAS_BIAS; HAS_ALIBI;
// and BLOCKS, how many should fit on a multiprocessor. kernel.py describes the fields of the structs.

#include "memory.cuh"
#include "tile_product.cuh"

struct Pick { PICK };
struct alignas(16) Span { SPAN };
struct Arguments { ARGUMENTS };

constexpr int PER_CHUNK = 16 / sizeof(Entry);
using Chunk = Pack<Entry, PER_CHUNK>;
using Four = Pack<int, 4>;

// The entries of a query or a key that a lane reads in one step along them.
constexpr int PER_STEP = PER_CHUNK < 4 ? 4 : PER_CHUNK;
constexpr int STEPS = KEY_CHUNKS * PER_CHUNK / (4 * PER_STEP);
constexpr int SWEEPS = VALUE_CHUNKS * PER_CHUNK / (8 * WIDE);

constexpr Sum LOG2_E = 1.4426950408889634;
constexpr Sum LOWEST = BITS == 64 ? -1.7976931348623157e308 : -3.4028234663852886e38;
// Scores are in powers of two, unless a bias near the type's lowest number could overflow then.
constexpr Sum UNIT = HAS_BIAS ? 1 : LOG2_E;

__device__ inline Sum hidden() { return -__uint_as_float(0x7f800000); }

__device__ inline Sum exponential(Sum x) {
  if (HAS_BIAS) x *= LOG2_E;
  return BITS == 64 ? exp2(x) : quick_exp2(x);
}

// Rows and chunks are placed so that the reads below meet no bank conflict.

struct Queries {
  static constexpr int SIZE = KEY_SIZE, CHUNKS = KEY_CHUNKS;
  Chunk chunks[TILE][CHUNKS];
  __device__ static int slot(int row) { return row; }
  __device__ Chunk& at(int slot, int chunk) { return chunks[slot][CHUNKS % 8 ? chunk : chunk ^ slot % 2 * 4]; }
};

// Even keys come first, so that the two products of a tile leave a lane with four neighbouring columns.
struct Keys : Queries {
  __device__ static int slot(int row) { return row % 2 * 8 + row / 2; }
};

struct Values {
  static constexpr int SIZE = VALUE_SIZE, CHUNKS = VALUE_CHUNKS;
  Chunk chunks[TILE][VALUE_STRIDE];
  __device__ static int slot(int row) { return row % 4 * 4 + row / 4; }
  __device__ Chunk& at(int slot, int chunk) { return chunks[slot][CHUNKS % 8 ? chunk : chunk ^ slot % 4 * 2]; }
};

struct Shared {
  Queries queries[GROUP];
  Keys keys[SIDE];
  Values values[SIDE];
};

extern "C" __device__ MemoryNeeds memory_needs = {sizeof(Shared), 0};

// Starts to fetch the 16 rows of one tile of a matrix, with zeros for those whose bits are not set.
template <class Tile>
__device__ inline void fetch(Tile& rows, const Entry* matrix, int tile, unsigned bits) {
  if (!bits) return;
  const Entry* first = matrix + (long long)tile * (TILE * Tile::SIZE);
#pragma unroll
  for (int start = 0; start < TILE * Tile::CHUNKS; start += THREADS) {
    const unsigned number = start + threadIdx.x, row = number / Tile::CHUNKS, chunk = number % Tile::CHUNKS;
    if (start + THREADS > TILE * Tile::CHUNKS && row >= TILE) break;
    const int left = Tile::SIZE - int(chunk) * PER_CHUNK;
    const bool is_read = bits >> row & 1 && (Tile::SIZE == Tile::CHUNKS * PER_CHUNK || left > 0);
    const Entry* entries = first + (row * Tile::SIZE + chunk * PER_CHUNK);
    Chunk& place = rows.at(Tile::slot(row), chunk);
    if (ALIGNED) copy_or_zero_later(&place, entries, is_read);
    else place = load<PER_CHUNK>(entries, is_read ? (1u << min(left, PER_CHUNK)) - 1 : 0);
  }
}

// The order of a product's terms is free, so a lane takes whole chunks, alike for queries and keys.
struct Terms {
  Quad quads[PER_STEP / 4];

  __device__ Terms(Queries& rows, int slot, int step) {
    constexpr int COUNT = PER_STEP / PER_CHUNK;
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      reinterpret_cast<Chunk*>(quads)[i] = rows.at(slot, 4 * (COUNT * step + i) + threadIdx.x % 4);
  }
};

#if BITS == 16
template <int COUNT>
__device__ inline Pack<Entry, COUNT> rounded(const Sum (&x)[COUNT]) {
  Pack<unsigned, COUNT / 2> pairs;
#pragma unroll
  for (int i = 0; i < COUNT; i += 2) pairs.x[i / 2] = BFLOAT ? bfloat_pair(x[i], x[i + 1]) : half_pair(x[i], x[i + 1]);
  return reinterpret_cast<Pack<Entry, COUNT>&>(pairs);
}
#else
template <int COUNT>
__device__ inline Pack<Entry, COUNT> rounded(const Sum (&x)[COUNT]) {
  Pack<Entry, COUNT> pack;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pack.x[i] = x[i];
  return pack;
}
#endif

// A patch as one warp sees it.
struct Patch {
  Four column, used, pattern;

  __device__ Patch(const Span& span, int repetition)
      : column(reinterpret_cast<const Four&>(span.column)),
        used(reinterpret_cast<const Four&>(span.used)),
        pattern(reinterpret_cast<const Four&>(span.pattern[threadIdx.x / WARP])) {
#pragma unroll
    for (int t = 0; t < SIDE; ++t) column.x[t] += SIDE * repetition;
  }

  __device__ bool is_whole() const {
    bool all = true;
#pragma unroll
    for (int t = 0; t < SIDE; ++t) all &= pattern.x[t] == WHOLE_PATTERN;
    return all;
  }

  __device__ bool is_empty() const { return !(pattern.x[0] | pattern.x[1] | pattern.x[2] | pattern.x[3]); }
};

// A lane's part of two rows of the result. Index `half` is for the rows lane_row() and 8 below it.
struct Rows {
  int top;  // the first of them, in the matrix
  Sum scale, slope;
  const Sum* bias;
  Sum largest[2] = {LOWEST, LOWEST}, total[2] = {};
  Sum doubt = 0;  // NaN once a kept score is not finite
  Sum sums[SWEEPS][WIDE][4] = {};
  Quad weights[SIDE][2];

  // IS_WHOLE spares a patch without any hidden entry the branches between its products.
  template <bool IS_WHOLE>
  __device__ void weigh(Shared& s, const Patch& patch, const Arguments& all) {
    Sum products[SIDE][2][4] = {};
    Queries& queries = s.queries[threadIdx.x / WARP];
#pragma unroll(STEPS <= 8 ? STEPS : 2)
    for (int step = 0; step < STEPS; ++step) {
      const Terms upper(queries, lane_row(), step), lower(queries, lane_row() + 8, step);
#pragma unroll
      for (int t = 0; t < SIDE; ++t) {
        if (!IS_WHOLE && patch.pattern.x[t] == NO_PATTERN) continue;
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const Terms key(s.keys[t], lane_row() + 8 * odd, step);
#pragma unroll
          for (int i = 0; i < PER_STEP / 4; ++i)
            multiply_add(products[t][odd], upper.quads[i], lower.quads[i], key.quads[i]);
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Sum scores[SIDE][4], highest = largest[half];
#pragma unroll
      for (int t = 0; t < SIDE; ++t) {
        if (!IS_WHOLE && patch.pattern.x[t] == NO_PATTERN) continue;
        const unsigned kept =
            IS_WHOLE ? ~0u : all.patterns[patch.pattern.x[t]].rows[lane_row() + 8 * half] >> lane_column();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int column = patch.column.x[t] * TILE + lane_column() + i;
          scores[t][i] = score(products[t][i % 2][2 * half + i / 2], kept >> i & 1, top + 8 * half, column, all);
          highest = fmax(highest, scores[t][i]);
        }
      }
      raise(half, highest);
#pragma unroll
      for (int t = 0; t < SIDE; ++t) {
        if (!IS_WHOLE && patch.pattern.x[t] == NO_PATTERN) continue;
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[t][i] = exponential(scores[t][i] - largest[half]);
        total[half] += (scores[t][0] + scores[t][1]) + (scores[t][2] + scores[t][3]);
        weights[t][half] = rounded(scores[t]);
      }
    }
  }

  __device__ Sum score(Sum product, bool is_kept, int row, int column, const Arguments& all) {
    Sum found = scale * product;
    if (HAS_ALIBI) found -= slope * abs(column - (row + all.columns - all.rows));
    if (HAS_BIAS) {
      const Sum added = is_kept ? bias[row * all.bias_row_stride + column * all.bias_column_stride] : 0;
      is_kept &= added != hidden(), found += added;
    }
    if (is_kept) doubt += 0 * found;
    return is_kept ? found : hidden();
  }

  // Makes the highest of the row's four lanes the score against which its weights are held.
  __device__ void raise(int half, Sum highest) {
    for (int bits = 1; bits < 4; bits *= 2) highest = fmax(highest, __shfl_xor_sync(~0u, highest, bits));
    const Sum factor = exponential(largest[half] - highest);
    largest[half] = highest, total[half] *= factor;
#pragma unroll
    for (int sweep = 0; sweep < SWEEPS; ++sweep)
#pragma unroll
      for (int j = 0; j < WIDE; ++j) sums[sweep][j][2 * half] *= factor, sums[sweep][j][2 * half + 1] *= factor;
  }

  // A lane reads WIDE neighbouring values of each of its four keys, and gives one to each product.
  template <bool IS_WHOLE>
  __device__ void add_values(Shared& s, const Patch& patch) {
#pragma unroll
    for (int t = 0; t < SIDE; ++t) {
      if (!IS_WHOLE && patch.pattern.x[t] == NO_PATTERN) continue;
      const Operand upper(weights[t][0]), lower(weights[t][1]);
#pragma unroll
      for (int sweep = 0; sweep < SWEEPS; ++sweep) {
        const int first = (8 * sweep + lane_row()) * WIDE;
        Pack<Entry, WIDE> read[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          Chunk& chunk = s.values[t].at(4 * i + threadIdx.x % 4, first / PER_CHUNK);
          read[i] = reinterpret_cast<Pack<Entry, WIDE>&>(chunk.x[first % PER_CHUNK]);
        }
#pragma unroll
        for (int j = 0; j < WIDE; ++j)
          multiply_add(sums[sweep][j], upper, lower, Quad{{read[0].x[j], read[1].x[j], read[2].x[j], read[3].x[j]}});
      }
    }
  }

  __device__ void write(Entry* matrix, int rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (int bits = 1; bits < 4; bits *= 2) total[half] += __shfl_xor_sync(~0u, total[half], bits);
      if (top + 8 * half >= rows) continue;
      const Sum factor = total[half] > 0 ? 1 / total[half] : 0;
      Entry* row = matrix + (long long)(top + 8 * half) * VALUE_SIZE;
#pragma unroll
      for (int part = 0; part < 2 * SWEEPS; ++part) {
        const int first = (part / 2 * 8 + threadIdx.x % 4 * 2 + part % 2) * WIDE;
        Sum values[WIDE];
#pragma unroll
        for (int j = 0; j < WIDE; ++j) values[j] = factor * sums[part / 2][j][2 * half + part % 2], doubt += 0 * values[j];
        const Pack<Entry, WIDE> pack = rounded(values);
        if (ALIGNED && first < VALUE_SIZE) reinterpret_cast<Pack<Entry, WIDE>&>(row[first]) = pack;
#pragma unroll
        for (int j = 0; j < WIDE; ++j)
          if (!ALIGNED && first + j < VALUE_SIZE) row[first + j] = pack.x[j];
      }
    }
  }
};

template <class Tiles>
__device__ inline void fetch_patch(Tiles (&tiles)[SIDE], const Entry* matrix, const Patch& patch) {
#pragma unroll
  for (int t = 0; t < SIDE; ++t) fetch(tiles[t], matrix, patch.column.x[t], patch.used.x[t]);
  close_copy_group();
}

__device__ inline void wait_for_fetches() {
  wait_for_copy_groups<0>();
  __syncthreads();
}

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

  // The list of spans is padded, so looking past a group's last one is safe.
  Patch patch(*span, 0);
  if (span < end) {
#pragma unroll
    for (int row = 0; row < GROUP; ++row) {
      const int tile = group * GROUP + row, height = max(0, min(all.rows - tile * TILE, TILE));
      fetch(s.queries[row], queries, tile, (1u << height) - 1);
    }
    fetch_patch(s.keys, keys, patch);
  }
  for (int repetition = 0; span < end;) {
    if (++repetition == span->repetitions) ++span, repetition = 0;
    const Patch next(*span, repetition);
    const bool is_whole = patch.is_whole(), is_empty = patch.is_empty();
    wait_for_fetches();
    fetch_patch(s.values, values, patch);
    if (is_whole) rows.weigh<true>(s, patch, all);
    else if (!is_empty) rows.weigh<false>(s, patch, all);
    wait_for_fetches();
    if (span < end) fetch_patch(s.keys, keys, next);
    if (is_whole) rows.add_values<true>(s, patch);
    else if (!is_empty) rows.add_values<false>(s, patch);
    patch = next;
  }
  rows.write(all.out + (long long)matrix * all.rows * VALUE_SIZE, all.rows);
  if (rows.doubt != 0) all.invalid[matrix] = true;
}
