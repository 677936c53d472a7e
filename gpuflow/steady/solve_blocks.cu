// Solves for one matrix with the inverses of factor_blocks.cu: inwards to the centre, and out
// again. The result holds what has been found so far.

#include "blocks.cuh"

struct Shared {
  Complex right[2][LARGEST];
};

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Shared>;

// A matrix as either side sees it.
struct Sides {
  const Arguments& all;
  Complex* entries;

  __device__ Complex get(int side, int unknown) const {
    return side ? conjugate(entries[all.transposed[unknown]]) : entries[all.places[unknown]];
  }
  __device__ void set(int side, int unknown, Complex value) const {
    entries[side ? all.transposed[unknown] : all.places[unknown]] = side ? conjugate(value) : value;
  }
  // What another block adds to a row.
  __device__ Complex coupled(const Complex* values, int side, int row, Block other) const {
    Complex total = 0;
    for (int e = all.row_starts[row]; e < all.row_starts[row + 1]; ++e)
      if (other.has(all.columns[e]))
        total = plus_product(total, values[e], get(side, all.columns[e]));
    return total;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) solve_blocks(long long, Arguments all) {
  auto& right = team_memory<Shared>().right;
  const long long point = blockIdx.x / all.matrices_each;
  const long long first = (long long)blockIdx.x * all.size * all.size;
  const Complex* values = all.values + point * all.entries;
  const Sides given{all, all.given + first}, found{all, all.found + first};

  for (int signed_k = all.blocks - 1; signed_k > -all.blocks; --signed_k) {
    const bool is_outward = signed_k < 0;
    const int k = is_outward ? -signed_k : signed_k, sides = k ? 2 : 1;
    const Block own = block_at(all, k), from = block_at(all, is_outward ? k - 1 : k + 1);
    for (int place = threadIdx.x; place < sides * own.size; place += THREADS) {
      const int side = place / own.size, i = place % own.size;
      Complex total = found.coupled(values, side, own.first + i, from);
      if (k == 0) total = total + conjugate(found.coupled(values, 1, all.mirrors[i], from));
      right[side][i] = is_outward ? total : total + given.get(side, own.first + i);
    }
    __syncthreads();
    // Neighbouring warps take the two sides of a row, which often share its entries.
    for (int place = threadIdx.x / WARP; place < sides * own.size; place += WARPS) {
      const int side = place % sides, i = place / sides;
      const Complex* row = inverse_of(all, point, side, k) + i * own.size;
      Complex total = 0;
      for (int j = threadIdx.x % WARP; j < own.size; j += WARP)
        total = plus_product(total, row[j], right[side][j]);
      total = lanes_sum<WARP>(total);
      if (threadIdx.x % WARP == 0)
        found.set(side, own.first + i, is_outward ? total + found.get(side, own.first + i) : total);
    }
    __syncthreads();
  }
}
