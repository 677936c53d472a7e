// Splitting steps for N <= 4.
//
// One thread owns one slice and keeps its whole matrix in registers. Warps and blocks share
// nothing. Links are row-major N x N matrices.

#include "splitting.cuh"

struct ThreadColumns {
  double2 x[N][COLUMNS];
  double pending[N];  // angles not yet applied, in half turns
  const double* levels;
  const LinkEntry* links;

  __device__ void gather(int part, double weight, const double* f) {
#pragma unroll
    for (int i = 0; i < N; ++i) pending[i] += weight * part_level(part, i, levels, f);
  }

  __device__ void turn() {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const double2 phase = phase_of(pending[i]);
      pending[i] = 0;
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) x[i][c] = times(phase, x[i][c]);
    }
  }

  __device__ void cross(int hop) {
    const LinkEntry* link = links + hop * N * N;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      double2 column[N] = {};
#pragma unroll
      for (int i = 0; i < N; ++i)
#pragma unroll
        for (int j = 0; j < N; ++j) add_product(column[i], link[i * N + j], x[j][c]);
#pragma unroll
      for (int i = 0; i < N; ++i) x[i][c] = column[i];
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) advance(ADVANCE_ARGUMENTS) {
  const long long slice = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (slice >= slice_count) return;
  const long long point = points[slice];
  initial += slice * initial_stride;
  const int step_count = steps[slice];
  const double start = starts[slice], h = widths[slice] / step_count;

  ThreadColumns columns = {{}, {}, levels + point * ROWS * N, links + point * link_stride};
#pragma unroll
  for (int k = 0; k < N * COLUMNS; ++k) columns.x[k / COLUMNS][k % COLUMNS] = initial[k];

  for (int step = 0; step < step_count; ++step) {
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) {
      double f[DRIVES];
      evaluate_drives(start + (step + NODE[stage]) * h, inputs + point * INPUTS, f);
      run_stage(columns, stage, h, f);
    }
  }
  columns.turn();

#pragma unroll
  for (int k = 0; k < N * COLUMNS; ++k)
    results[slice * N * COLUMNS + k] = columns.x[k / COLUMNS][k % COLUMNS];
}
