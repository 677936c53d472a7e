// Just enough of CUDA to run a kernel on the CPU, one block at a time. Each thread is a coroutine
// that runs until its next barrier. They take turns in alternating order, which exposes most races.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

using std::abs, std::isfinite, std::max, std::min;

#define __device__
#define __global__
#define __shared__
#define __launch_bounds__(...)

struct alignas(16) double2 {
  double x, y;
};
struct alignas(8) float2 {
  float x, y;
};
static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim;
double2 block_memory[1 << 14];

inline double rsqrt(double x) { return 1 / sqrt(x); }

namespace emulator {

constexpr size_t STACK_BYTES = 1 << 15;
static ucontext_t scheduler, threads[1024];
static bool finished[1024];
static void (*body)();

inline void wait() { swapcontext(&threads[threadIdx.x], &scheduler); }

inline void run_block() {
  static std::vector<char> stacks(1024 * STACK_BYTES);
  memset(block_memory, 0xff, sizeof block_memory);  // NaN, so that reading it too soon shows
  for (unsigned t = 0; t < blockDim.x; ++t) {
    getcontext(&threads[t]);
    threads[t].uc_stack = {&stacks[t * STACK_BYTES], 0, STACK_BYTES};
    threads[t].uc_link = &scheduler;
    finished[t] = false;
    makecontext(&threads[t], [] { body(), finished[threadIdx.x] = true; }, 0);
  }
  for (int turn = blockIdx.x; std::count(finished, finished + blockDim.x, false); ++turn)
    for (unsigned t = 0; t < blockDim.x; ++t) {
      threadIdx.x = turn % 2 ? t : blockDim.x - 1 - t;
      if (!finished[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
    }
}

template <class... Types, size_t... I>
void call(void (*kernel)(Types...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Types*>(arguments[I])...);
}

template <class... Types>
void launch(void (*kernel)(Types...), unsigned blocks, unsigned block, void** arguments) {
  static void (*current)(Types...);
  static void** given;
  current = kernel, given = arguments, blockDim.x = block;
  body = [] { call(current, given, std::index_sequence_for<Types...>()); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block();
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(); }
inline void __syncwarp(unsigned = 0) { emulator::wait(); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  static T posted[1024];
  posted[threadIdx.x] = value;
  emulator::wait();
  value = posted[threadIdx.x ^ mask];
  emulator::wait();
  return value;
}
