// Inverts each block of a Liouvillian, with what the blocks outside it add, from the outside in.
//
// Macros: IN_SHARED, which is 0 if a block must be worked on where its inverse will stay.

#include "blocks.cuh"

struct Shared {
  Complex matrix[IN_SHARED ? LARGEST * LARGEST : 1], row[LARGEST], column[LARGEST];
  int swapped_with[LARGEST];
};

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Shared>;

// Entry (i, j) of U S L. S is the inverse of the block `outer`, and U and L lead from and to it.
__device__ inline Complex folded(const Arguments& all, const Complex* values,
                                 const Complex* inverse, Block outer, int i, int j) {
  Complex total = 0;
  for (int a = all.row_starts[i]; a < all.row_starts[i + 1]; ++a) {
    if (!outer.has(all.columns[a])) continue;
    const Complex* row = inverse + (all.columns[a] - outer.first) * outer.size;
    Complex inner = 0;
    for (int k = all.column_starts[j]; k < all.column_starts[j + 1]; ++k) {
      const int b = all.by_column[k];
      if (outer.has(all.rows[b]))
        inner = plus_product(inner, row[all.rows[b] - outer.first], values[b]);
    }
    total = plus_product(total, values[a], inner);
  }
  return total;
}

// Gauss and Jordan's method in place, with the largest entry of each column as its pivot.
__device__ inline void invert(Complex* a, int m, Shared& shared) {
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  for (int k = 0; k < m; ++k) {
    if (warp == 0) {
      double largest = -1;
      int pivot = k;
      for (int i = lane; i < m; i += WARP) {
        const Complex entry = shared.column[i] = a[i * m + k];
        if (i >= k && rough_modulus(entry) > largest) largest = rough_modulus(entry), pivot = i;
      }
      for (int bits = WARP / 2; bits; bits /= 2) {
        const double other = exchanged(largest, bits);
        const int place = __shfl_xor_sync(~0u, pivot, bits);
        if (other > largest || (other == largest && place < pivot)) largest = other, pivot = place;
      }
      if (lane == 0) shared.swapped_with[k] = pivot;
    }
    __syncthreads();
    const int pivot = shared.swapped_with[k];
    const Complex scale = reciprocal(shared.column[pivot]);
    for (int j = threadIdx.x; j < m; j += THREADS) {
      const Complex entry = j == k ? scale : scale * a[pivot * m + j];
      a[pivot * m + j] = a[k * m + j];
      a[k * m + j] = shared.row[j] = entry;
    }
    __syncthreads();
    for (int j = lane; j < m; j += WARP) {
      const Complex entry = -shared.row[j];
#pragma unroll 4
      for (int i = warp; i < m; i += WARPS) {
        const Complex old = j == k ? Complex(0) : a[i * m + j];
        if (i != k) a[i * m + j] = plus_product(old, shared.column[i == pivot ? k : i], entry);
      }
    }
    __syncthreads();
  }
  // The swaps of rows are undone as swaps of columns, each row by its own thread.
  for (int i = threadIdx.x; i < m; i += THREADS) {
    for (int k = m - 1; k >= 0; --k) {
      const int other = shared.swapped_with[k];
      if (other == k) continue;
      const Complex entry = a[i * m + k];
      a[i * m + k] = a[i * m + other], a[i * m + other] = entry;
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) factor_blocks(long long, Arguments all) {
  const long long point = blockIdx.x;
  const Complex* values = all.values + point * all.entries;
  const double rate = all.rates[point];
  const Complex exponent = all.exponents[point];
  Shared& shared = team_memory<Shared>();

  for (int k = all.blocks - 1; k >= 0; --k) {
    const Block own = block_at(all, k), outer = block_at(all, k + 1);
    const int m = own.size;
    for (int side = 0; side < (k ? all.sides : 1); ++side) {
      Complex* const inverse = inverse_of(all, point, side, k);
      Complex* const a = IN_SHARED ? shared.matrix : inverse;
      for (int place = threadIdx.x; place < m * m; place += THREADS) {
        const int i = own.first + place / m, j = own.first + place % m;
        Complex total = folded(all, values, inverse_of(all, point, side, k + 1), outer, i, j);
        if (k == 0) {
          const Complex* below = inverse_of(all, point, 1, 1);
          const int row = all.mirrors[i], column = all.mirrors[j];
          total = total + conjugate(folded(all, values, below, outer, row, column));
          if (row == i && column == j) total.re += rate / all.size;
        }
        a[place] = -total;
      }
      __syncthreads();
      for (int i = threadIdx.x; i < m; i += THREADS) {
        for (int e = all.row_starts[own.first + i]; e < all.row_starts[own.first + i + 1]; ++e) {
          if (!own.has(all.columns[e])) continue;
          const int j = all.columns[e] - own.first;
          Complex entry = values[e];
          if (i == j && k > 0) entry.re = fmin(entry.re, -LEAST_DAMPING * rate);
          if (i == j) entry = entry - (side ? conjugate(exponent) : exponent);
          a[i * m + j] = a[i * m + j] - entry;
        }
      }
      __syncthreads();
      invert(a, m, shared);
      if (IN_SHARED)
        for (int place = threadIdx.x; place < m * m; place += THREADS) inverse[place] = a[place];
      __syncthreads();
    }
  }
}
