// For stacks of matrices x and y: the sum over rows of conj(x) weight y, in each column.
//
// One thread owns one column of one matrix, so a warp reads along rows. Blocks share nothing.

extern "C" __global__ void column_products(long long count, long long rows, long long columns,
                                           const double2* __restrict__ x,
                                           const double* __restrict__ weights,
                                           const double2* __restrict__ y,
                                           double2* __restrict__ sums) {
  const long long index = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (index >= count * columns) return;
  const long long top = index / columns * rows * columns + index % columns;
  double2 sum = {};
  for (int row = 0; row < rows; ++row) {
    const double2 a = x[top + row * columns], b = y[top + row * columns];
    sum.x += weights[row] * (a.x * b.x + a.y * b.y);
    sum.y += weights[row] * (a.x * b.y - a.y * b.x);
  }
  sums[index] = sum;
}
