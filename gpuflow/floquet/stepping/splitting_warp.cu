// Splitting steps for 4 < N <= 64, on the FP64 tensor cores.
//
// One warp owns COLUMN_TILES tiles of 8 columns of one slice, in registers, from the first step to
// the last. Lane 4g + t owns, of column g in each tile, the levels t, t + 4, t + 8, ...: its slots.
// The warps of a block share nothing.
//
// A link is applied as (columns)^T (link)^T, with real parts in the first 8 rows of the left
// operand and imaginary parts in the other 8. The links' rows are permuted beforehand so that a
// product's result lands in the slots where the next product needs it: no data moves between lanes.
// Links are [row tile][slot][lane], padded with zeros; see _as_fragments in fused_stepper.py.
//
// More macros: COLUMN_TILES, and WIDE_TILES, which is 1 from compute capability 9.0 on.

#include "splitting.cuh"

constexpr int WARP = 32;
constexpr int SLOTS = (N + 3) / 4;
constexpr int LEVEL_TILES = (N + 7) / 8;
constexpr int PADDED_SLOTS = 2 * LEVEL_TILES;
constexpr int LEVELS_PER_LANE = (N + WARP - 1) / WARP;  // of the phases, which all lanes share
constexpr int WARP_COLUMNS = 8 * COLUMN_TILES;
constexpr int WARPS_PER_SLICE = (COLUMNS + WARP_COLUMNS - 1) / WARP_COLUMNS;

__device__ constexpr bool has_drives(int part) {
  constexpr int row_part[ROWS] = ROW_PARTS;
  constexpr int row_drive[ROWS] = ROW_DRIVES;
  for (int row = 0; row < ROWS; ++row)
    if (row_part[row] == part && row_drive[row] >= 0) return true;
  return false;
}

// Without drives, part 0 has the same phases in every step. Where they fit, they are kept in a table:
// a row for the start of each stage, and two for the slice's own ends, which join no other stage.
constexpr bool KEEPS_PHASES = PARTS > 1 && N <= WARP && !has_drives(0);
constexpr int OPENING = STAGES, CLOSING = STAGES + 1, KEPT_ROWS = KEEPS_PHASES ? STAGES + 2 : 1;
using Phases = double2[4 * SLOTS];

// Adds (8 complex rows x 4) times (4 x 8 real) to two neighbouring slots.
__device__ inline void multiply_add(double2& even, double2& odd, double2 a, double b) {
#if WIDE_TILES
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(even.x), "+d"(odd.x), "+d"(even.y), "+d"(odd.y)
      : "d"(a.x), "d"(a.y), "d"(b));
#else
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(even.x), "+d"(odd.x)
      : "d"(a.x), "d"(b));
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(even.y), "+d"(odd.y)
      : "d"(a.y), "d"(b));
#endif
}

__device__ inline void multiply_add(double2& even, double2& odd, double2 a, double2 b) {
  multiply_add(even, odd, a, b.x);
  multiply_add(even, odd, make_double2(-a.y, a.x), b.y);
}

struct WarpColumns {
  double2 x[COLUMN_TILES][SLOTS];
  double pending[LEVELS_PER_LANE];  // angles not yet applied, in half turns
  const double* levels;
  const LinkEntry* links;
  double2* fresh;  // shared, [LEVELS_PER_LANE * WARP]
  int lane;
  const double2* kept;  // the row of the table for this stage
  bool is_kept;         // whether the next turn is by that row

  __device__ void gather(int part, double weight, const double* f) {
    is_kept = KEEPS_PHASES && part == 0;
    if (is_kept) return;
#pragma unroll
    for (int k = 0; k < LEVELS_PER_LANE; ++k)
      pending[k] += weight * part_level(part, min(lane + k * WARP, N - 1), levels, f);
  }

  __device__ void turn() {
    if (!is_kept) {
      __syncwarp();
#pragma unroll
      for (int k = 0; k < LEVELS_PER_LANE; ++k) {
        fresh[lane + k * WARP] = phase_of(pending[k]);
        pending[k] = 0;
      }
      __syncwarp();
    }
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const double2 phase = (is_kept ? kept : fresh)[4 * slot + lane % 4];
#pragma unroll
      for (int c = 0; c < COLUMN_TILES; ++c) x[c][slot] = times(phase, x[c][slot]);
    }
  }

  __device__ void cross(int hop) {
    const LinkEntry* link = links + hop * LEVEL_TILES * PADDED_SLOTS * WARP + lane;
    double2 y[COLUMN_TILES][PADDED_SLOTS] = {};
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot)
#pragma unroll
      for (int tile = 0; tile < LEVEL_TILES; ++tile) {
        const LinkEntry entry = link[(tile * PADDED_SLOTS + slot) * WARP];
#pragma unroll
        for (int c = 0; c < COLUMN_TILES; ++c)
          multiply_add(y[c][2 * tile], y[c][2 * tile + 1], x[c][slot], entry);
      }
#pragma unroll
    for (int c = 0; c < COLUMN_TILES; ++c)
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot) x[c][slot] = y[c][slot];
  }

  // Calls visit(entry, its index in an N x COLUMNS matrix) for this lane's entries.
  template <class Visit>
  __device__ void for_each_entry(int first_column, Visit visit) {
#pragma unroll
    for (int c = 0; c < COLUMN_TILES; ++c)
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot) {
        const int level = 4 * slot + lane % 4, column = first_column + 8 * c + lane / 4;
        if (level < N && column < COLUMNS) visit(x[c][slot], level * COLUMNS + column);
      }
  }
};

__device__ inline void keep_phases(Phases* table, const double* levels, double h, int lane) {
  if (lane >= 4 * SLOTS) return;
  const double half_turns = h * INVERSE_PI * part_level(0, min(lane, N - 1), levels, nullptr);
  for (int row = 0; row < KEPT_ROWS; ++row) {
    const int ending = row == CLOSING || row == 0 ? STAGES - 1 : row - 1;
    const double before = row == OPENING ? 0 : INWARD[ending];
    const double after = row == CLOSING ? 0 : OUTWARD[row % STAGES];
    table[row][lane] = phase_of((before + after) * half_turns);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) advance(ADVANCE_ARGUMENTS) {
  __shared__ double2 fresh[THREADS / WARP][LEVELS_PER_LANE * WARP];
  __shared__ Phases kept[THREADS / WARP][KEPT_ROWS];
  __shared__ double drives[THREADS / WARP][STAGES][DRIVES];

  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const long long job = blockIdx.x * (long long)(THREADS / WARP) + warp;
  const long long slice = job / WARPS_PER_SLICE;
  if (slice >= slice_count) return;
  const int first_column = job % WARPS_PER_SLICE * WARP_COLUMNS;
  const long long point = points[slice];
  initial += slice * initial_stride;
  const int step_count = steps[slice];
  const double start = starts[slice], h = widths[slice] / step_count;

  WarpColumns columns = {
      {}, {}, levels + point * ROWS * N, links + point * link_stride, fresh[warp], lane};
  if (KEEPS_PHASES) keep_phases(kept[warp], columns.levels, h, lane);
  columns.for_each_entry(first_column, [&](double2& z, int index) { z = initial[index]; });

  for (int step = 0; step < step_count; ++step) {
    __syncwarp();
    if (lane < STAGES)
      evaluate_drives(start + (step + NODE[lane]) * h, inputs + point * INPUTS, drives[warp][lane]);
    __syncwarp();
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) {
      if (KEEPS_PHASES) columns.kept = kept[warp][step || stage ? stage : OPENING];
      run_stage(columns, stage, h, drives[warp][stage]);
    }
  }
  if (KEEPS_PHASES) columns.kept = kept[warp][CLOSING];
  columns.turn();

  double2* result = results + slice * N * COLUMNS;
  columns.for_each_entry(first_column, [&](double2& z, int index) { result[index] = z; });
}
