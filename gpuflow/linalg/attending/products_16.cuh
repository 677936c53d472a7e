// Attention's two products for entries of 16 bits, whose operands the hardware gathers from shared memory.
//
// A row has one spare chunk, so that eight rows start in different banks.

struct Queries {
  static constexpr int SIZE = KEY_SIZE, CHUNKS = KEY_CHUNKS;
  Chunk chunks[TILE][CHUNKS + 1];
  __device__ static int slot(int row) { return row; }
  __device__ Chunk& at(int slot, int chunk) { return chunks[slot][chunk]; }
};

// Even keys come first, so that the two products of a tile leave a lane with four neighbouring columns.
struct Keys : Queries {
  __device__ static int slot(int row) { return row % 2 * 8 + row / 2; }
};

// The first two of each lane's four keys come first.
struct Values {
  static constexpr int SIZE = VALUE_SIZE, CHUNKS = VALUE_CHUNKS;
  Chunk chunks[TILE][VALUE_STRIDE];
  __device__ static int slot(int row) { return row / 2 % 2 * 8 + row / 4 * 2 + row % 2; }
  __device__ Chunk& at(int slot, int chunk) { return chunks[slot][chunk]; }
};

// To two sums of 8 columns each.
__device__ inline void multiply_add(Sum (*sums)[4], const unsigned (&a)[4], const unsigned (&b)[4]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (BFLOAT) mma_bf16_m16n8k16(sums[i], a, {b[2 * i], b[2 * i + 1]});
    else mma_f16_m16n8k16(sums[i], a, {b[2 * i], b[2 * i + 1]});
  }
}

template <int COUNT>
__device__ inline void add_scores(Sum (*products)[2][4], Queries& queries, Keys* keys) {
  const int lane = threadIdx.x % WARP;
#pragma unroll
  for (int chunk = 0; chunk < KEY_CHUNKS; chunk += 2) {
    unsigned query[4], key[4];
    load_matrices<false>(query, &queries.at(lane % 16, chunk + lane / 16));
#pragma unroll
    for (int t = 0; t < COUNT; ++t) {
      load_matrices<false>(key, &keys[t].at(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
      multiply_add(products[t], query, key);
    }
  }
}

__device__ inline void add_values(Sum (&sums)[PARTS][4], const Sum (&weights)[2][4], Values& values) {
  const int lane = threadIdx.x % WARP;
  unsigned pairs[4], value[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = rounded_pair(weights[i % 2][i / 2 * 2], weights[i % 2][i / 2 * 2 + 1]);
#pragma unroll
  for (int chunk = 0; chunk < VALUE_CHUNKS; chunk += 2) {
    load_matrices<true>(value, &values.at(lane % 16, chunk + lane / 16));
    multiply_add(sums + chunk, pairs, value);
  }
}

__device__ inline void write_row(Entry* row, const Sum (&sums)[PARTS][4], int half) {
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const int first = 8 * part + threadIdx.x % 4 * 2;
    const unsigned pair = rounded_pair(sums[part][2 * half], sums[part][2 * half + 1]);
    if (ALIGNED && first < VALUE_SIZE) reinterpret_cast<unsigned&>(row[first]) = pair;
    if (!ALIGNED && first < VALUE_SIZE) row[first] = pair;
    if (!ALIGNED && first + 1 < VALUE_SIZE) row[first + 1] = pair >> 16;
  }
}
