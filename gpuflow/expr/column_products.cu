// For stacks of matrices x and y: the sum over rows of conj(x) weight y, in each column.
//
// One thread owns one column of one matrix, so a warp reads along rows. Blocks share nothing.

#include "complex.cuh"

extern "C" __global__ void column_products(long long count, long long rows, long long columns,
                                           const Complex* __restrict__ x, const double* __restrict__ weights,
                                           const Complex* __restrict__ y, Complex* __restrict__ sums) {
  const long long index = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (index >= count) return;
  const long long top = index / columns * rows * columns + index % columns;
  Complex sum = 0;
  for (int row = 0; row < rows; ++row)
    sum = plus_product(sum, weights[row], conjugate(x[top + row * columns]) * y[top + row * columns]);
  sums[index] = sum;
}
