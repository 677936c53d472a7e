// One pass over states of qubits: a diagonal, then gates on up to TILE_BITS of the qubits, then a diagonal.
//
// One block owns a tile: the 2^TILE_BITS entries of one state that differ only in those qubits, which
// include the lowest, so that it is read in long runs. The tile stays in shared memory through some
// rounds. In a round each thread holds the 8 entries that differ only in three qubits, in registers, and
// applies the gates on those. The columns of a point are neighbours in the grid, so that they share its
// diagonals in the cache. It may work in place.
//
// Macros: TILE_BITS; PAIRS, if any gate is on two qubits; BLOCKS, that are to share a multiprocessor;
// ROUND, the layout of a round; NONE, for a round's gate that it does not have.

#include "complex.cuh"
#include "memory.cuh"

struct Round {
  ROUND
};
struct Arguments {
  ARGUMENTS
};

constexpr int TILE = 1 << TILE_BITS, HELD = 8;
static_assert(THREADS * HELD == TILE);

extern "C" {
__device__ MemoryNeeds memory_needs = {TILE * sizeof(Complex), 0};
}

// Eight neighbouring threads then use different banks, whichever qubits they hold.
__device__ inline int swizzled(int k) { return k ^ ((k >> 3 ^ k >> 6 ^ k >> 9) & 7); }

__device__ inline int with_zero_at(int k, int bit) { return k >> bit << (bit + 1) | (k & ((1 << bit) - 1)); }

// The bits of k, spread over the places that the mask has set.
__device__ inline unsigned spread(unsigned k, unsigned mask) {
  unsigned found = 0;
  for (; k; k >>= 1, mask &= mask - 1) found |= k & 1 ? mask & -mask : 0;
  return found;
}

template <int Bit>
__device__ inline void apply_to_one(Complex (&x)[HELD], const Complex* __restrict__ gate) {
  const Complex a = gate[0], b = gate[1], c = gate[2], d = gate[3];
#pragma unroll
  for (int k = 0; k < HELD; ++k) {
    if (k >> Bit & 1) continue;
    const Complex zero = x[k], one = x[k | 1 << Bit];
    x[k] = plus_product(a * zero, b, one), x[k | 1 << Bit] = plus_product(c * zero, d, one);
  }
}

// On the first two of the three qubits. The second is the gate's slower index.
__device__ inline void apply_to_two(Complex (&x)[HELD], const Complex* __restrict__ gate) {
  Complex y[HELD] = {};
#pragma unroll
  for (int k = 0; k < 16; ++k) {
    const Complex entry = gate[k];
    y[k / 4] = plus_product(y[k / 4], entry, x[k % 4]);
    y[4 + k / 4] = plus_product(y[4 + k / 4], entry, x[4 + k % 4]);
  }
#pragma unroll
  for (int k = 0; k < HELD; ++k) x[k] = y[k];
}

// Where a thread's entries lie: in a state, its rows are first | offsets[k].
struct Place {
  long long point, state;
  unsigned thread, first;

  __device__ explicit Place(const Arguments& all) : thread(threadIdx.x) {
    unsigned block = blockIdx.x;
    // Hiding their origin makes the compiler work all this out twice, rather than spill it meanwhile.
    asm volatile("" : "+r"(thread), "+r"(block));
    const unsigned tile = block / all.columns, tiles = all.size >> TILE_BITS;
    point = tile / tiles, state = (point * all.columns + block % all.columns) * all.size;
    first = spread(tile % tiles, ~all.tile_mask) | spread(thread, all.tile_mask);
  }
};

__device__ inline void load(Complex* tile, const Arguments& all) {
  const Place at(all);
  const Complex *states = all.states + at.state, *before = all.before + at.point * all.before_stride;
  Complex x[HELD];
#pragma unroll
  for (int k = 0; k < HELD; ++k) x[k] = states[at.first | all.offsets[k]];
  if (all.before) {
#pragma unroll
    for (int k = 0; k < HELD; ++k) x[k] = before[at.first | all.offsets[k]] * x[k];
  }
#pragma unroll
  for (int k = 0; k < HELD; ++k) tile[swizzled(at.thread + k * THREADS)] = x[k];
}

__device__ inline void store(const Complex* tile, const Arguments& all) {
  const Place at(all);
  const Complex *after = all.after + at.point * all.after_stride, *added = all.added + at.state;
  Complex x[HELD] = {};
  if (all.added) {
#pragma unroll
    for (int k = 0; k < HELD; ++k) x[k] = added[at.first | all.offsets[k]];
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < HELD; ++k) {
    const Complex value = tile[swizzled(at.thread + k * THREADS)];
    x[k] = all.after ? plus_product(x[k], after[at.first | all.offsets[k]], value) : x[k] + value;
  }
#pragma unroll
  for (int k = 0; k < HELD; ++k) all.results[at.state + (at.first | all.offsets[k])] = x[k];
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) gates(long long count, Arguments all) {
  Complex* tile = reinterpret_cast<Complex*>(block_memory);
  load(tile, all);
  const Complex* own = all.entries + (long long)(blockIdx.x / all.columns / (all.size >> TILE_BITS)) * all.entry_stride;
#pragma unroll 1
  for (int number = 0; number < all.round_count; ++number) {
    const Round& round = static_cast<const Round*>(all.rounds)[number];
    // The swizzle is linear in the bits, so that of a sum of them is the sum of theirs.
    const int base = swizzled(with_zero_at(with_zero_at(with_zero_at(threadIdx.x, round.rising[0]), round.rising[1]), round.rising[2]));
    const int steps[] = {swizzled(1 << round.bits[0]), swizzled(1 << round.bits[1]), swizzled(1 << round.bits[2])};
    const auto place = [&](int k) { return base ^ (k & 1 ? steps[0] : 0) ^ (k & 2 ? steps[1] : 0) ^ (k & 4 ? steps[2] : 0); };
    Complex x[HELD];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < HELD; ++k) x[k] = tile[place(k)];
    if (PAIRS && round.on_two != NONE) apply_to_two(x, own + round.on_two);
    if (round.on_one[0] != NONE) apply_to_one<0>(x, own + round.on_one[0]);
    if (round.on_one[1] != NONE) apply_to_one<1>(x, own + round.on_one[1]);
    if (round.on_one[2] != NONE) apply_to_one<2>(x, own + round.on_one[2]);
#pragma unroll
    for (int k = 0; k < HELD; ++k) tile[place(k)] = x[k];
  }
  store(tile, all);
}
