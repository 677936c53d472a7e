// One Householder step towards the tridiagonal form of large Hermitian matrices. Launch it for k = 0 to N - 1.
//
// The work is bound by memory, so a step passes once over the upper triangle alone: it applies the last
// step's reflector and multiplies by its own. PARTS teams share a matrix. Each owns every PARTS-th strip
// of rows, and a lane owns columns of those. Teams never wait for each other: each leaves its part of
// the product for the next launch, in which they all add the parts up and find the same reflector.
//
// The matrices are overwritten. If KEEPS, the reflectors are kept as householder.cuh describes.
//
// Macros: those of householder.cuh; PARTS; KEEPS.

#include "householder.cuh"
#include "team.cuh"

constexpr int STRIP = 8;  // rows that a lane loads at once
constexpr int OWN_ROWS = (N + STRIP * PARTS - 1) / (STRIP * PARTS) * STRIP;
constexpr int PADDED = OWN_ROWS * PARTS;

struct Shared {
  Update updates[PADDED];
  Number next[PADDED];
  Number row_sums[WARPS][OWN_ROWS];
  double sums[WARPS];
};

// From one launch to the next. Each matrix has two, used in turn, and zero at first.
struct Handover {
  Number v[N], along_rows[N], along_columns[PARTS][N];
};

__device__ inline void complete_update(Shared& s, const Handover& last, int k) {
  double overlap = 0;
  for (int j = k + team_lane(); j < N; j += TEAM) {
    Number product = last.along_rows[j];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) product = product + last.along_columns[part][j];
    s.updates[j] = {last.v[j], product};
    overlap += real_part(conjugate(last.v[j]) * product);
  }
  overlap = team_sum(overlap, s.sums);
  for (int j = k + team_lane(); j < N; j += TEAM)
    s.updates[j].w = s.updates[j].w - overlap / 2 * s.updates[j].v;
  team_sync();
}

// From row k, which s.next holds. Returns its diagonal entry and its coupling to the next row.
__device__ inline Link find_reflector(Shared& s, int k, Number& shift) {
  double squared_length = 0;
  for (int j = k + team_lane(); j < N; j += TEAM) {
    s.next[j] = conjugate(updated(s.next[j], s.updates[k], s.updates[j]));
    if (j > k) squared_length += squared_modulus(s.next[j]);
  }
  squared_length = team_sum(squared_length, s.sums);
  const Reflector reflector(s.next[min(k + 1, N - 1)], squared_length);
  shift = reflector.shift;
  team_sync();
  for (int j = k + 1 + team_lane(); j < N; j += TEAM) s.next[j] = reflector.v(s.next[j], j == k + 1);
  team_sync();
  return {real_part(s.next[k]), squared_length};
}

// Sums each of STRIP numbers over a warp, with a lane keeping half of its numbers in each round.
// Lane l returns sum l / (32 / STRIP).
__device__ inline Number strip_sum(Number (&terms)[STRIP]) {
#pragma unroll
  for (int half = STRIP / 2; half; half /= 2) {
    const int bit = half * (32 / STRIP);
    const bool is_upper = threadIdx.x & bit;
#pragma unroll
    for (int r = 0; r < half; ++r) {
      const Number low = terms[r], high = terms[r + half];
      terms[r] = (is_upper ? high : low) + exchanged(is_upper ? low : high, bit);
    }
  }
  return lanes_sum<32 / STRIP>(terms[0]);
}

// Updates the team's rows in 32 columns, and returns the sum down the lane's column.
__device__ inline Number pass(Shared& s, Number* matrix, int k, int part, int first_column) {
  const int lane = threadIdx.x % 32, j = first_column + lane;
  const Update column = s.updates[min(j, N - 1)];
  const Number v = s.next[min(j, N - 1)];
  Number column_sum = 0;
  const int begin = (k + 1) / (STRIP * PARTS);
  const int end = min(OWN_ROWS / STRIP, (first_column + 32 - part * STRIP + STRIP * PARTS - 1) / (STRIP * PARTS));
  for (int strip = begin; strip < end; ++strip) {
    // Every other step goes upwards, and so starts with what the cache still holds.
    const int own = STRIP * (k % 2 ? begin + end - 1 - strip : strip), top = own * PARTS + part * STRIP;
    const auto is_live = [&](int i) { return k < i && i <= j && j < N; };
    Number terms[STRIP];
#pragma unroll
    for (int r = 0; r < STRIP; ++r) terms[r] = is_live(top + r) ? matrix[(top + r) * N + j] : 0;
#pragma unroll
    for (int r = 0; r < STRIP; ++r) {
      const int i = top + r;
      if (!is_live(i)) continue;
      const Number entry = matrix[i * N + j] = updated(terms[r], s.updates[i], column);
      terms[r] = i < j ? entry * v : 0;
      column_sum = plus_product(column_sum, i < j ? conjugate(entry) : real_part(entry), s.next[i]);
    }
    const Number sum = strip_sum(terms);
    Number& kept = s.row_sums[threadIdx.x / 32][own + lane / (32 / STRIP)];
    if (lane % (32 / STRIP) == 0) kept = kept + sum;
  }
  return column_sum;
}

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Shared, 2 * sizeof(Handover)>;

extern "C" __global__ void __launch_bounds__(THREADS)
    reduce_step(long long count, int k, Number* matrices, Handover* handovers, Link* links, Number* reflectors) {
  const long long index = team_number() / PARTS;
  const int part = team_number() % PARTS, lane = team_lane();
  Shared& s = team_memory<Shared>();
  Number* matrix = matrices + index * N * N;
  Handover& handover = handovers[2 * index + k % 2];
  for (int j = k + lane; j < N; j += TEAM) s.next[j] = matrix[k * N + j];
  for (int i = lane; i < WARPS * OWN_ROWS; i += TEAM) s.row_sums[i / OWN_ROWS][i % OWN_ROWS] = 0;
  complete_update(s, handovers[2 * index + (k + 1) % 2], k);
  Number shift;
  const Link found = find_reflector(s, k, shift);
  if (KEEPS && part == 0) {
    Number* row = reflectors + (index * N + k) * N;
    for (int j = k + 1 + lane; j < N; j += TEAM) row[j] = s.next[j];
    if (lane == 0 && k == 0) row[0] = 1;
    if (lane == 0 && k + 1 < N) row[N + k + 1] = next_phase(row[k], shift);
  }
  if (part == 0 && lane == 0) {
    links[index * N + k].diagonal = found.diagonal;
    links[index * N + (k + 1) % N].coupling = found.coupling;
  }
  // The warps take long and short columns in turn, so that they all have about the same work.
  const int sweeps = ((N - 1) / 32 - (k + 1) / 32) / WARPS + 1, warp = lane / 32;
  for (int turn = 0; turn < sweeps; ++turn) {
    const int sweep = k % 2 ? sweeps - 1 - turn : turn;
    const int first = 32 * ((N - 1) / 32 - sweep * WARPS - (sweep % 2 ? WARPS - 1 - warp : warp));
    if (first + 31 <= k) continue;
    const Number sum = pass(s, matrix, k, part, first);
    const int j = first + lane % 32;
    if (k < j && j < N) handover.along_columns[part][j] = sum;
    if (k < j && j < N && part == 0) handover.v[j] = s.next[j];
  }
  team_sync();
  for (int own = lane; own < OWN_ROWS; own += TEAM) {
    Number sum = 0;
    for (int warp = 0; warp < WARPS; ++warp) sum = sum + s.row_sums[warp][own];
    const int i = (own / STRIP * PARTS + part) * STRIP + own % STRIP;
    if (i < N) handover.along_rows[i] = sum;
  }
}
