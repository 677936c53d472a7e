// Attention's two products for entries of 32 or 64 bits.
//
// Rows and chunks are placed so that the reads below meet no bank conflict.

constexpr int STEPS = KEY_CHUNKS * PER_CHUNK / TILE, SWEEPS = PARTS / WIDE;

struct Queries {
  static constexpr int SIZE = KEY_SIZE, CHUNKS = KEY_CHUNKS;
  Chunk chunks[TILE][CHUNKS];
  __device__ static int slot(int row) { return row; }
  __device__ Chunk& at(int slot, int chunk) { return chunks[slot][CHUNKS % 8 ? chunk : chunk ^ slot % 2 * 4]; }

  // The order of a product's terms is free, so a lane takes whole chunks, alike for queries and keys.
  __device__ Quad terms(int slot, int step) {
    constexpr int COUNT = 4 / PER_CHUNK;
    Quad quad;
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      reinterpret_cast<Chunk*>(&quad)[i] = at(slot, 4 * (COUNT * step + i) + threadIdx.x % 4);
    return quad;
  }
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

template <int COUNT>
__device__ inline void add_scores(Sum (*products)[2][4], Queries& queries, Keys* keys) {
#pragma unroll(STEPS <= 8 ? STEPS : 2)
  for (int step = 0; step < STEPS; ++step) {
    const Operand upper(queries.terms(lane_row(), step)), lower(queries.terms(lane_row() + 8, step));
#pragma unroll
    for (int t = 0; t < COUNT; ++t)
#pragma unroll
      for (int odd = 0; odd < 2; ++odd)
        multiply_add(products[t][odd], upper, lower, keys[t].terms(lane_row() + 8 * odd, step));
  }
}

// A lane reads WIDE neighbouring values of each of its four keys, and gives one to each product.
__device__ inline void add_values(Sum (&sums)[PARTS][4], const Sum (&weights)[2][4], Values& values) {
  const auto quad = [](const Sum (&x)[4]) { return Quad{{x[0], x[1], x[2], x[3]}}; };
  const Operand upper(quad(weights[0])), lower(quad(weights[1]));
#pragma unroll
  for (int sweep = 0; sweep < SWEEPS; ++sweep) {
    const int first = (8 * sweep + lane_row()) * WIDE;
    Pack<Entry, WIDE> read[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Chunk& chunk = values.at(4 * i + threadIdx.x % 4, first / PER_CHUNK);
      read[i] = reinterpret_cast<Pack<Entry, WIDE>&>(chunk.x[first % PER_CHUNK]);
    }
#pragma unroll
    for (int j = 0; j < WIDE; ++j)
      multiply_add(sums[sweep * WIDE + j], upper, lower, Quad{{read[0].x[j], read[1].x[j], read[2].x[j], read[3].x[j]}});
  }
}

__device__ inline void write_row(Entry* row, const Sum (&sums)[PARTS][4], int half) {
#pragma unroll
  for (int part = 0; part < 2 * SWEEPS; ++part) {
    const int first = (part / 2 * 8 + threadIdx.x % 4 * 2 + part % 2) * WIDE;
    Pack<Entry, WIDE> pack;
#pragma unroll
    for (int j = 0; j < WIDE; ++j) pack.x[j] = sums[part / 2 * WIDE + j][2 * half + part % 2];
    if (ALIGNED && first < VALUE_SIZE) reinterpret_cast<Pack<Entry, WIDE>&>(row[first]) = pack;
#pragma unroll
    for (int j = 0; j < WIDE; ++j)
      if (!ALIGNED && first + j < VALUE_SIZE) row[first + j] = pack.x[j];
  }
}
