// One pass over states of qubits: a diagonal, then gates on up to TILE_BITS of the qubits, then a diagonal.
//
// One block owns a tile: the 2^TILE_BITS entries of one state that differ only in those qubits, which
// include the lowest, so that it is read in long runs. The tile stays in shared memory through some
// rounds. In a round each thread holds the 8 entries that differ only in three qubits, in registers, and
// applies the gates on those. The columns of a point are neighbours in the grid, so that they share its
// diagonals in the cache. It may work in place.
//
// Macros: TILE_BITS; ROUND, the layout of a round; NONE, for a round's gate that it does not have.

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

extern "C" __global__ void __launch_bounds__(THREADS, THREADS < 64 ? 16 : 1024 / THREADS) gates(long long count, Arguments all) {
  Complex* tile = reinterpret_cast<Complex*>(block_memory);
  const int tiles = all.size >> TILE_BITS, column = blockIdx.x % all.columns;
  const long long point = blockIdx.x / all.columns / tiles, state = (point * all.columns + column) * all.size;
  const unsigned first = spread(blockIdx.x / all.columns % tiles, ~all.tile_mask) | spread(threadIdx.x, all.tile_mask);

  Complex x[HELD];
#pragma unroll
  for (int k = 0; k < HELD; ++k) x[k] = all.states[state + (first | all.offsets[k])];
  if (all.before) {
#pragma unroll
    for (int k = 0; k < HELD; ++k) x[k] = all.before[point * all.before_stride + (first | all.offsets[k])] * x[k];
  }
#pragma unroll
  for (int k = 0; k < HELD; ++k) tile[swizzled(threadIdx.x + k * THREADS)] = x[k];

  const Complex* own = all.entries + point * all.entry_stride;
#pragma unroll 1
  for (int number = 0; number < all.round_count; ++number) {
    const Round& round = static_cast<const Round*>(all.rounds)[number];
    // The swizzle is linear in the bits, so that of a sum of them is the sum of theirs.
    const int base = swizzled(with_zero_at(with_zero_at(with_zero_at(threadIdx.x, round.rising[0]), round.rising[1]), round.rising[2]));
    const int steps[] = {swizzled(1 << round.bits[0]), swizzled(1 << round.bits[1]), swizzled(1 << round.bits[2])};
    const auto place = [&](int k) { return base ^ (k & 1 ? steps[0] : 0) ^ (k & 2 ? steps[1] : 0) ^ (k & 4 ? steps[2] : 0); };
    __syncthreads();
#pragma unroll
    for (int k = 0; k < HELD; ++k) x[k] = tile[place(k)];
    if (round.on_two != NONE) apply_to_two(x, own + round.on_two);
    if (round.on_one[0] != NONE) apply_to_one<0>(x, own + round.on_one[0]);
    if (round.on_one[1] != NONE) apply_to_one<1>(x, own + round.on_one[1]);
    if (round.on_one[2] != NONE) apply_to_one<2>(x, own + round.on_one[2]);
#pragma unroll
    for (int k = 0; k < HELD; ++k) tile[place(k)] = x[k];
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < HELD; ++k) x[k] = all.added ? all.added[state + (first | all.offsets[k])] : Complex{};
#pragma unroll
  for (int k = 0; k < HELD; ++k) {
    const unsigned row = first | all.offsets[k];
    Complex value = tile[swizzled(threadIdx.x + k * THREADS)];
    if (all.after) value = all.after[point * all.after_stride + row] * value;
    x[k] = x[k] + value;
  }
#pragma unroll
  for (int k = 0; k < HELD; ++k) all.results[state + (first | all.offsets[k])] = x[k];
}
