// Splitting steps for N <= 4.
//
// One thread owns one slice and keeps its whole matrix in registers. Warps and blocks share
// nothing. Links are row-major N x N matrices.

#include "splitting.cuh"

struct ThreadColumns {
  Complex x[N][COLUMNS];
  double pending[N];  // angles not yet applied, in half turns
  const double* levels;
  const Number* links;

  __device__ void add_angles(int part, double weight, const double* f) {
#pragma unroll
    for (int i = 0; i < N; ++i) pending[i] += weight * part_level(part, i, levels, f);
  }

  __device__ void apply_phases() {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Complex phase = phase_of(pending[i]);
      pending[i] = 0;
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) x[i][c] = phase * x[i][c];
    }
  }

  __device__ void change_basis(int hop) {
    const Number* link = links + hop * N * N;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      Complex column[N] = {};
#pragma unroll
      for (int i = 0; i < N; ++i)
#pragma unroll
        for (int j = 0; j < N; ++j) column[i] = plus_product(column[i], link[i * N + j], x[j][c]);
#pragma unroll
      for (int i = 0; i < N; ++i) x[i][c] = column[i];
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) splitting_thread(long long count, Arguments all) {
  const long long index = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (index >= count) return;
  const Slice slice(all, index);

  ThreadColumns columns = {{}, {}, slice.levels, slice.links};
#pragma unroll
  for (int k = 0; k < N * COLUMNS; ++k) columns.x[k / COLUMNS][k % COLUMNS] = slice.initial[k];

  for (int step = 0; step < slice.steps; ++step) {
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) {
      double f[DRIVES];
      evaluate_drives(slice, step, stage, f);
      run_stage(columns, stage, slice.h, f);
    }
  }
  columns.apply_phases();

#pragma unroll
  for (int k = 0; k < N * COLUMNS; ++k) slice.result[k] = columns.x[k / COLUMNS][k % COLUMNS];
}
