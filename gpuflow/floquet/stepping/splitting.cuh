// What the fused splitting kernels share: their arguments, the drives and the order of flows.
//
// A kernel applies each slice's propagator to an N x COLUMNS matrix, in the basis of part 0.
// H is a sum of PARTS parts, each diagonal in its own basis. A row is one drive's eigenvalues in
// one part; a link changes basis between neighbouring parts. See gpuflow/floquet/scheme.py.
//
// Macros, from gpuflow/floquet/fused_stepper.py:
//   N, COLUMNS, THREADS                      sizes
//   PARTS, ROWS, ROW_PARTS, ROW_DRIVES       the rows; drive -1 is the constant 1
//   COMPLEX_LINKS                            0 or 1
//   DRIVES, INPUTS, DRIVE_CODE               statements that fill f[DRIVES] from t, input[INPUTS]
//   STAGE_NODES, STAGE_OUTWARD, STAGE_INWARD the scheme's coefficients

constexpr int STAGES = 10;
constexpr int HOPS = 2 * (PARTS - 1);  // links crossed in a stage: out to the last part and back
constexpr double INVERSE_PI = 0.318309886183790671538;

__constant__ double NODE[STAGES] = STAGE_NODES;
__constant__ double OUTWARD[STAGES] = STAGE_OUTWARD;
__constant__ double INWARD[STAGES] = STAGE_INWARD;

#if COMPLEX_LINKS
using LinkEntry = double2;
#else
using LinkEntry = double;
#endif

#define ADVANCE_ARGUMENTS                                                          \
  long long slice_count,                                                           \
      const long long *__restrict__ points, /* [slice] */                          \
      const double *__restrict__ starts,    /* [slice] */                          \
      const double *__restrict__ widths,    /* [slice] */                          \
      const long long *__restrict__ steps,  /* [slice] */                          \
      const double *__restrict__ inputs,    /* [point][INPUTS] */                  \
      const double *__restrict__ levels,    /* [point][ROWS][N] */                 \
      const LinkEntry *__restrict__ links,  /* [point, or all as one][HOPS][...] */ \
      long long link_stride,                /* between points */                   \
      const double2 *__restrict__ initial,  /* [slice, or all as one][N][COLUMNS] */ \
      long long initial_stride,             /* between slices */                   \
      double2 *__restrict__ results         /* [slice][N][COLUMNS] */

// The operations of gpuflow/expr/real.py that C lacks. Unlike fmin and fmax, they pass NaN on.
__device__ inline double minimum(double a, double b) { return a < b || a != a ? a : b; }
__device__ inline double maximum(double a, double b) { return a > b || a != a ? a : b; }
__device__ inline double angle(double y, double x) { return atan2(y + 0.0, x); }
__device__ inline double if_real(double re, double im) {
  return fabs(im) <= 1e-12 * fabs(re) ? re : nan("");
}

__device__ inline void evaluate_drives(double t, const double* input, double* f) { DRIVE_CODE }

// One part's eigenvalue number `level`, with the drives at the values f.
__device__ inline double part_level(int part, int level, const double* levels, const double* f) {
  constexpr int row_part[ROWS] = ROW_PARTS;
  constexpr int row_drive[ROWS] = ROW_DRIVES;
  double sum = 0;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    if (row_part[row] != part) continue;
    const double value = levels[row * N + level];
    sum += row_drive[row] < 0 ? value : value * f[row_drive[row] < 0 ? 0 : row_drive[row]];
  }
  return sum;
}

// exp(-i pi half_turns). In these units the reduction of the argument is exact and cheap.
__device__ inline double2 phase_of(double half_turns) {
  double2 phase;
  sincospi(-half_turns, &phase.y, &phase.x);
  return phase;
}

__device__ inline double2 times(double2 a, double2 b) {
  return make_double2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

__device__ inline void add_product(double2& sum, double a, double2 b) {
  sum.x += a * b.x;
  sum.y += a * b.y;
}

__device__ inline void add_product(double2& sum, double2 a, double2 b) {
  sum.x += a.x * b.x - a.y * b.y;
  sum.y += a.x * b.y + a.y * b.x;
}

// One stage. Flows of the same part only add to an angle, which is applied before the next link.
// `Columns` has gather(part, weight, f), turn() and cross(hop).
template <class Columns>
__device__ inline void run_stage(Columns& columns, int stage, double h, const double* f) {
  const double outward = OUTWARD[stage] * (h * INVERSE_PI);
  const double inward = INWARD[stage] * (h * INVERSE_PI);
  columns.gather(0, PARTS == 1 ? outward + inward : outward, f);
  constexpr int UNROLLED_HOPS = HOPS == 2 && N <= 32 ? 2 : 1;
#pragma unroll UNROLLED_HOPS
  for (int hop = 0; hop < HOPS; ++hop) {
    columns.turn();
    columns.cross(hop);
    const int part = hop < PARTS - 1 ? hop + 1 : HOPS - 1 - hop;
    const double weight = part == PARTS - 1 ? outward + inward : hop < PARTS - 1 ? outward : inward;
    columns.gather(part, weight, f);
  }
}
