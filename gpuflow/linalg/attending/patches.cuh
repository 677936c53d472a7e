// What attention and its gradients share: taking the tiles that a mask keeps, a patch at a time.
//
// One block owns a group of rows of tiles, with a warp for each row. It takes the columns that any of them
// keeps, and a warp skips the products of the tiles that its own row does not keep. Keys and values that no
// row of the group keeps arrive as 0.
//
// Macros: those of tile_product.cuh, with ALIGNED for rows that are multiples of 16 bytes; GROUP; SIDE, the
// columns of tiles in a patch; STAGES; KEY_SIZE and VALUE_SIZE, the lengths of a row; KEY_CHUNKS, VALUE_CHUNKS
// and VALUE_STRIDE, those in shared memory; WIDE, the values that a lane reads at once; HAS_BIAS; HAS_ALIBI;
// and BLOCKS, how many should fit on a multiprocessor. spans.py and launches.py describe the structs.

#include "memory.cuh"
#include "rows.cuh"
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
// Scores are in powers of two, unless a bias near the type's lowest number could overflow then.
constexpr Sum UNIT = HAS_BIAS ? 1 : LOG2_E;

__device__ inline Sum hidden() { return -__uint_as_float(0x7f800000); }

__device__ inline Sum exponential(Sum x) {
  if (HAS_BIAS) x *= LOG2_E;
  return BITS == 64 ? exp2(x) : quick_exp2(x);
}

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

// Where a patch's tiles lie.
struct Places {
  Four column, used;

  __device__ Places(const Span& span, int repetition)
      : column(reinterpret_cast<const Four&>(span.column)), used(reinterpret_cast<const Four&>(span.used)) {
#pragma unroll
    for (int t = 0; t < SIDE; ++t) column.x[t] += SIDE * repetition;
  }

  template <class Tile>
  __device__ void fetch_into(Tile (&tiles)[SIDE], const Entry* matrix) const {
#pragma unroll
    for (int t = 0; t < SIDE; ++t) fetch(tiles[t], matrix, column.x[t], used.x[t]);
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

__device__ inline void add_kept_scores(Sum (&products)[SIDE][2][4], Queries& queries, Keys* keys, const Patch& patch) {
  if (patch.tiles == (1 << SIDE) - 1) return add_scores<SIDE>(products, queries, keys);
#pragma unroll
  for (int t = 0; t < SIDE; ++t)
    if (patch.tiles >> t & 1) add_scores<1>(products + t, queries, keys + t);
}

// The rows of tiles that a block owns, and its spans.
struct Group {
  Four members;
  const Span *first, *end;
  int top;  // the lane's first row of entries

  __device__ Group(const Arguments& all, const Pick& pick) {
    const long long number = (long long)pick.variant * all.groups + blockIdx.x % all.groups;
    members = reinterpret_cast<const Four*>(all.members)[number];
    first = all.spans + all.first_spans[number], end = all.spans + all.first_spans[number + 1];
    top = all.members[number * GROUP + threadIdx.x / WARP] * TILE + lane_row();
  }

  // Starts to fetch them from a matrix that has so many rows.
  __device__ void fetch_into(Queries (&tiles)[GROUP], const Entry* matrix, int rows) const {
    if (first == end) return;
#pragma unroll
    for (int i = 0; i < GROUP; ++i)
      fetch(tiles[i], matrix, members.x[i], (1u << max(0, min(rows - members.x[i] * TILE, TILE))) - 1);
  }
};

// Calls use(patch, stage) for each patch of the spans that the warp keeps any of, once what
// start_fetching(places, stage) asked for has arrived. With two stages, the next is fetched meanwhile.
template <class Fetching, class Using>
__device__ inline void for_each_patch(const Span* span, const Span* end, const Pattern* patterns,
                                      Fetching start_fetching, Using use) {
  const auto fetch_next = [&](const Places& places, int stage) {
    if (span < end) start_fetching(places, stage), close_copy_group();
  };
  fetch_next(Places(*span, 0), 0);
  for (int repetition = 0, stage = 0; span < end; stage = STAGES - 1 - stage) {
    const Patch patch(*span, repetition, patterns);
    if (++repetition == span->repetitions) ++span, repetition = 0;
    const Places next(*span, repetition);  // the list of spans is padded for this
    wait_for_copy_groups<0>();
    __syncthreads();
    if (STAGES == 2) fetch_next(next, 1 - stage);
    if (patch.tiles) use(patch, stage);
    if (STAGES == 1) __syncthreads(), fetch_next(next, 0);
  }
}

// The score of a query and a key from their product. A bias of -inf hides the entry.
struct Scoring {
  const Arguments& all;
  Sum scale, slope;
  long long first_bias;

  __device__ Scoring(const Arguments& all, const Pick& pick)
      : all(all), scale(all.scale * UNIT), slope(HAS_ALIBI ? all.slopes[pick.head] * UNIT : 0),
        first_bias(pick.bias * all.bias_size) {}

  __device__ int distance(int query, int key) const { return abs(key - (query + all.columns - all.rows)); }

  __device__ long long bias_place(int query, int key) const {
    return first_bias + query * all.bias_row_stride + key * all.bias_column_stride;
  }

  __device__ Sum score(Sum product, int query, int key, bool& is_kept) const {
    Sum found = scale * product;
    if (HAS_ALIBI) found -= slope * distance(query, key);
    if (HAS_BIAS) {
      const Sum added = is_kept ? all.bias[bias_place(query, key)] : 0;
      is_kept &= added != hidden(), found += added;
    }
    return found;
  }
};
