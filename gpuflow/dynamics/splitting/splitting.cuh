// What the fused splitting kernels share: their arguments, the drives and the order of flows.
//
// A kernel applies each slice's propagator to an N x COLUMNS matrix, in the basis of part 0.
// H is a sum of PARTS parts, each diagonal in its own basis. A row is one drive's eigenvalues in
// one part; a link changes basis between neighbouring parts. See splitter.py and schemes.py.
//
// Macros, from fused_stepper.py:
//   N, COLUMNS                               sizes
//   PARTS, ROWS, ROW_PARTS, ROW_DRIVES       the rows; the drive STATIC is the constant 1
//   COMPLEX                                  whether the links are
//   STAGES, STAGE_NODES, STAGE_OUTWARD       the scheme's coefficients

#include "complex.cuh"
#include "drives.cuh"

struct Arguments {
  ARGUMENTS
};

constexpr int HOPS = 2 * (PARTS - 1);  // links crossed in a stage: out to the last part and back
constexpr double INVERSE_PI = 0.318309886183790671538;

__constant__ double NODE[STAGES] = {STAGE_NODES};
__constant__ double OUTWARD[STAGES] = {STAGE_OUTWARD};

// What the threads that own a slice need to know about it.
struct Slice {
  int steps;
  double start, h;
  const double *inputs, *levels;
  const Number* links;
  const Complex* initial;
  Complex* result;

  __device__ Slice(const Arguments& all, long long index) {
    const long long point = all.points[index];
    steps = all.steps[index], start = all.starts[index], h = all.widths[index] / steps;
    inputs = all.inputs + point * INPUTS, levels = all.levels + point * ROWS * N;
    links = all.links + (all.link_stride ? all.link_rows[point] * all.link_stride : 0);
    initial = all.initial + index * all.initial_stride, result = all.results + index * N * COLUMNS;
  }
};

__device__ inline void evaluate_drives(const Slice& slice, int step, int stage, double* f) {
  [[maybe_unused]] const double t = slice.start + (step + NODE[stage]) * slice.h, *input = slice.inputs;
  DRIVE_CODE
}

// One part's eigenvalue number `level`, with the drives at the values f.
__device__ inline double part_level(int part, int level, const double* levels, const double* f) {
  constexpr int row_part[ROWS] = {ROW_PARTS};
  constexpr int row_drive[ROWS] = {ROW_DRIVES};
  double sum = 0;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (row_part[row] != part) continue;
    const double value = levels[row * N + level];
    sum += row_drive[row] == STATIC ? value : value * f[row_drive[row] == STATIC ? 0 : row_drive[row]];
  }
  return sum;
}

// exp(-i pi half_turns). In these units the reduction of the argument is exact and cheap.
__device__ inline Complex phase_of(double half_turns) {
  Complex phase;
  sincospi(-half_turns, &phase.im, &phase.re);
  return phase;
}

// One stage. Flows of the same part only add to an angle, which is applied before the next link.
// `Columns` has add_angles(part, weight, f), apply_phases() and change_basis(hop).
template <class Columns>
__device__ inline void run_stage(Columns& columns, int stage, double h, const double* f) {
  const double outward = OUTWARD[stage] * (h * INVERSE_PI);
  const double inward = OUTWARD[STAGES - 1 - stage] * (h * INVERSE_PI);
  columns.add_angles(0, PARTS == 1 ? outward + inward : outward, f);
  constexpr int UNROLLED_HOPS = HOPS == 2 && N <= 32 ? 2 : 1;
#pragma unroll UNROLLED_HOPS
  for (int hop = 0; hop < HOPS; ++hop) {
    columns.apply_phases();
    columns.change_basis(hop);
    const int part = hop < PARTS - 1 ? hop + 1 : HOPS - 1 - hop;
    const double weight = part == PARTS - 1 ? outward + inward : hop < PARTS - 1 ? outward : inward;
    columns.add_angles(part, weight, f);
  }
}
