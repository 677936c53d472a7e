// Splitting steps for 4 < N <= 128, on the FP64 tensor cores.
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
// More macros: LEVEL_TILES, COLUMN_TILES, WARPS_PER_SLICE, and WIDE_TILES, which is 1 from compute
// capability 9.0 on.

#include "intrinsics.cuh"
#include "splitting.cuh"

constexpr int SLOTS = (N + 3) / 4;
constexpr int PADDED_SLOTS = 2 * LEVEL_TILES;
constexpr int LEVELS_PER_LANE = (N + WARP - 1) / WARP;  // of the phases, which all lanes share
constexpr int WARP_COLUMNS = 8 * COLUMN_TILES;

__device__ constexpr bool has_drives(int part) {
  constexpr int row_part[ROWS] = {ROW_PARTS};
  constexpr int row_drive[ROWS] = {ROW_DRIVES};
  for (int row = 0; row < ROWS; ++row)
    if (row_part[row] == part && row_drive[row] != STATIC) return true;
  return false;
}

constexpr int STAGES_AT_ONCE = STAGES < 12 ? STAGES : 12;  // whose drives are evaluated together
using Drives = double[STAGES_AT_ONCE][DRIVES];
using Fresh = Complex[LEVELS_PER_LANE * WARP];

// Without drives, part 0 has the same phases in every step. Where they fit, they are kept in a table.
// It has a row for the start of each stage in the first half of a step, which the second half
// mirrors, and one for the slice's own ends, which join no other stage.
using Phases = Complex[4 * SLOTS];
constexpr int AT_AN_END = STAGES / 2 + 1;
constexpr int STATIC_SHARED_BYTES = 48 * 1024;
constexpr bool KEEPS_PHASES =
    PARTS > 1 && N <= WARP && !has_drives(0) &&
    THREADS / WARP * ((AT_AN_END + 1) * sizeof(Phases) + sizeof(Drives) + sizeof(Fresh)) <= STATIC_SHARED_BYTES;
constexpr int KEPT_ROWS = KEEPS_PHASES ? AT_AN_END + 1 : 1;

// Adds (8 complex rows x 4) times (4 x 8 real) to two neighbouring slots.
__device__ inline void multiply_add(Complex& even, Complex& odd, Complex a, double b) {
#if WIDE_TILES
  mma_f64_m16n8k4(even.re, odd.re, even.im, odd.im, a.re, a.im, b);
#else
  mma_f64_m8n8k4(even.re, odd.re, a.re, b);
  mma_f64_m8n8k4(even.im, odd.im, a.im, b);
#endif
}

__device__ inline void multiply_add(Complex& even, Complex& odd, Complex a, Complex b) {
  multiply_add(even, odd, a, b.re);
  multiply_add(even, odd, Complex(-a.im, a.re), b.im);
}

struct WarpColumns {
  Complex x[COLUMN_TILES][SLOTS];
  double pending[LEVELS_PER_LANE];  // angles not yet applied, in half turns
  const double* levels;
  const Number* links;
  Complex* fresh;  // shared
  int lane;
  const Complex* kept;  // the row of the table for this stage
  bool is_kept;         // whether the next phases are that row

  __device__ void add_angles(int part, double weight, const double* f) {
    is_kept = KEEPS_PHASES && part == 0;
    if (is_kept) return;
#pragma unroll
    for (int k = 0; k < LEVELS_PER_LANE; ++k)
      pending[k] += weight * part_level(part, min(lane + k * WARP, N - 1), levels, f);
  }

  __device__ void apply_phases() {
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
      const Complex phase = (is_kept ? kept : fresh)[4 * slot + lane % 4];
#pragma unroll
      for (int c = 0; c < COLUMN_TILES; ++c) x[c][slot] = phase * x[c][slot];
    }
  }

  __device__ void change_basis(int hop) {
    const Number* link = links + hop * LEVEL_TILES * PADDED_SLOTS * WARP + lane;
    Complex y[COLUMN_TILES][PADDED_SLOTS] = {};
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot)
#pragma unroll
      for (int tile = 0; tile < LEVEL_TILES; ++tile) {
        const Number entry = link[(tile * PADDED_SLOTS + slot) * WARP];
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
    const double weight = row == AT_AN_END ? OUTWARD[0] : OUTWARD[row] + OUTWARD[(STAGES - row) % STAGES];
    table[row][lane] = phase_of(weight * half_turns);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) splitting_warp(long long count, Arguments all) {
  __shared__ Fresh fresh[THREADS / WARP];
  __shared__ Phases kept[THREADS / WARP][KEPT_ROWS];
  __shared__ Drives drives[THREADS / WARP];

  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const long long index = blockIdx.x * (long long)(THREADS / WARP) + warp;
  if (index / WARPS_PER_SLICE >= count) return;
  const int first_column = index % WARPS_PER_SLICE * WARP_COLUMNS;
  const Slice slice(all, index / WARPS_PER_SLICE);

  WarpColumns columns = {{}, {}, slice.levels, slice.links, fresh[warp], lane};
  if (KEEPS_PHASES) keep_phases(kept[warp], slice.levels, slice.h, lane);
  columns.for_each_entry(first_column, [&](Complex& z, int k) { z = slice.initial[k]; });

  for (int step = 0; step < slice.steps; ++step)
#pragma unroll 1
    for (int first = 0; first < STAGES; first += STAGES_AT_ONCE) {
      const int end = min(first + STAGES_AT_ONCE, STAGES);
      __syncwarp();
      if (first + lane < end) evaluate_drives(slice, step, first + lane, drives[warp][lane]);
      __syncwarp();
#pragma unroll 1
      for (int stage = first; stage < end; ++stage) {
        if (KEEPS_PHASES) columns.kept = kept[warp][step || stage ? min(stage, STAGES - stage) : AT_AN_END];
        run_stage(columns, stage, slice.h, drives[warp][stage - first]);
      }
    }
  if (KEEPS_PHASES) columns.kept = kept[warp][AT_AN_END];
  columns.apply_phases();

  columns.for_each_entry(first_column, [&](Complex& z, int k) { slice.result[k] = z; });
}
