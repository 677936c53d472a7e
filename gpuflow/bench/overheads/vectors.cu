// The smallest useful kernels, for the benchmarks. A thread owns one element.

__device__ inline long long element() { return blockIdx.x * (long long)blockDim.x + threadIdx.x; }

extern "C" __global__ void multiply(long long count, const float* a, const float* b, float* out) {
  if (element() < count) out[element()] = a[element()] * b[element()];
}

extern "C" __global__ void add(long long count, const float* a, const float* b, float* out) {
  if (element() < count) out[element()] = a[element()] + b[element()];
}
