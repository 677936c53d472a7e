// Explicit Runge-Kutta steps of X' = A(t) X from X = 1, for a real and sparse A.
//
// A team owns COLUMNS columns of one slice's map. Lane i keeps row i of them, of every stage's
// slope and of A in registers. Only the stage's argument goes through shared memory.
//
// Macros, from runge_kutta.py:
//   LEVELS, N, COLUMNS, TILES          sizes; N is the square of LEVELS, and TILES teams share a slice
//   ENTRIES, ENTRY_DRIVES              the entries kept for each row; the drive DRIVES is the constant 1
//   INTEGRALS, INTEGRAL_DRIVES         the drives f for which the integral of f X is wanted
//   STAGES, STAGE_NODES, STAGE_WEIGHTS, STAGE_MATRIX   the Butcher tableau

#include "drives.cuh"
#include "team.cuh"

struct Arguments {
  ARGUMENTS
};

// A commutator reads a density matrix down its columns. With an odd pitch those lie in different banks.
constexpr int PITCH = LEVELS | 1;
__device__ inline int slot_of(int row) { return row / LEVELS * PITCH + row % LEVELS; }

struct Shared {
  double x[2][COLUMNS][LEVELS * PITCH];  // two of them, so that a stage needs only one barrier
  double f[2][STAGES][DRIVES + 1];
};

__constant__ double NODE[STAGES] = {STAGE_NODES};

// A drive may jump, or be 0/0, exactly at the end of a slice, so the stages keep just inside it.
__device__ inline void evaluate_drives(const double* input, double start, double width, double fraction,
                                       double* f) {
  const double margin = fmin(0.25 * width, 1e-13 * width + 1e-15 * fabs(start));
  const double t = start + fmin(fmax(fraction * width, margin), width - margin);
  DRIVE_CODE
  f[DRIVES] = 1;
}

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Shared>;

extern "C" __global__ void __launch_bounds__(THREADS) runge_kutta(long long count, Arguments all) {
  if (team_number() >= count) return;
  constexpr int entry_drive[ENTRIES] = {ENTRY_DRIVES};
  constexpr int integral_drive[INTEGRALS + 1] = {INTEGRAL_DRIVES};
  constexpr double weight[STAGES] = {STAGE_WEIGHTS};
  constexpr double matrix[STAGES * STAGES] = {STAGE_MATRIX};
  Shared& s = team_memory<Shared>();
  const long long slice = team_number() / TILES, point = all.points[slice];
  const int first_column = team_number() % TILES * COLUMNS, steps = all.steps[slice];
  const int row = min(team_lane(), N - 1);  // spare lanes repeat the last
  const double start = all.starts[slice], width = all.widths[slice], h = width / steps;

  double a[ENTRIES];
  int slots[ENTRIES];
#pragma unroll
  for (int e = 0; e < ENTRIES; ++e) {
    a[e] = h * all.entries[(point * N + row) * ENTRIES + e];
    slots[e] = slot_of(all.columns[row * ENTRIES + e]);
  }
  double x[COLUMNS], integral[INTEGRALS + 1][COLUMNS] = {};
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) x[c] = row == first_column + c;

  for (int step = 0; step < steps; ++step) {
    for (int stage = team_lane(); stage < STAGES; stage += TEAM) {
      const double fraction = (step + NODE[stage]) / steps;
      evaluate_drives(all.inputs + point * INPUTS, start, width, fraction, s.f[step % 2][stage]);
    }
    double slope[STAGES][COLUMNS], change[COLUMNS] = {};
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      double argument[COLUMNS];
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        double sum = 0;
#pragma unroll
        for (int j = 0; j < stage; ++j)
          if (matrix[stage * STAGES + j] != 0) sum += matrix[stage * STAGES + j] * slope[j][c];
        s.x[stage % 2][c][slot_of(row)] = argument[c] = x[c] + sum;
        slope[stage][c] = 0;
      }
      team_sync();
      const double* f = s.f[step % 2][stage];
#pragma unroll
      for (int e = 0; e < ENTRIES; ++e) {
        const double entry = entry_drive[e] == DRIVES ? a[e] : a[e] * f[entry_drive[e]];
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) slope[stage][c] += entry * s.x[stage % 2][c][slots[e]];
      }
      if (weight[stage] == 0) continue;
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        change[c] += weight[stage] * slope[stage][c];
#pragma unroll
        for (int k = 0; k + 1 <= INTEGRALS; ++k)
          integral[k][c] += weight[stage] * f[integral_drive[k]] * argument[c];
      }
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) x[c] += change[c];
  }
  static_assert(STAGES % 2 == 0, "a step's first stage must not reuse the buffer of the last");

  double* result = all.results + (slice * (1 + INTEGRALS) * N + row) * N + first_column;
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) {
    if (first_column + c >= N) break;
    result[c] = x[c];
#pragma unroll
    for (int k = 0; k + 1 <= INTEGRALS; ++k) result[(1 + k) * N * N + c] = h * integral[k][c];
  }
}
