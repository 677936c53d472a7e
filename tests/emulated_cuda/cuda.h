// Just enough of CUDA to run a kernel on the CPU, one block at a time. Each thread is a coroutine
// that runs until it must wait at a barrier. They take turns in alternating order, which exposes most races.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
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
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline int __double2hiint(double x) { return __builtin_bit_cast(long long, x) >> 32; }

namespace emulator {

constexpr size_t STACK_BYTES = 1 << 15;
static ucontext_t scheduler, threads[1024];
static bool finished[1024];
static void (*body)();

struct Barrier {
  unsigned arrived, round;
};
static Barrier of_block, of_lanes[1024];  // the latter by the first thread of a mask
static std::pair<Barrier*, unsigned> awaited[1024];

inline void wait(Barrier& barrier, unsigned members) {
  awaited[threadIdx.x] = {&barrier, barrier.round};
  if (++barrier.arrived == members) barrier = {0, barrier.round + 1};
  swapcontext(&threads[threadIdx.x], &scheduler);
}

inline bool can_run(unsigned t) {
  return !finished[t] && (!awaited[t].first || awaited[t].first->round != awaited[t].second);
}

inline void run_block() {
  static std::vector<char> stacks(1024 * STACK_BYTES);
  memset(block_memory, 0xff, sizeof block_memory);  // NaN, so that reading it too soon shows
  for (unsigned t = 0; t < blockDim.x; ++t) {
    getcontext(&threads[t]);
    threads[t].uc_stack = {&stacks[t * STACK_BYTES], 0, STACK_BYTES};
    threads[t].uc_link = &scheduler;
    finished[t] = false, awaited[t] = {};
    makecontext(&threads[t], [] { body(), finished[threadIdx.x] = true; }, 0);
  }
  for (int turn = blockIdx.x; std::count(finished, finished + blockDim.x, false); ++turn) {
    bool is_stuck = true;
    for (unsigned t = 0; t < blockDim.x; ++t) {
      threadIdx.x = turn % 2 ? t : blockDim.x - 1 - t;
      if (can_run(threadIdx.x)) is_stuck = false, swapcontext(&scheduler, &threads[threadIdx.x]);
    }
    if (is_stuck) fputs("a barrier that some threads never reach\n", stderr), abort();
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

inline void __syncthreads() { emulator::wait(emulator::of_block, blockDim.x); }
inline void __syncwarp(unsigned mask = ~0u) {
  const unsigned first = threadIdx.x / 32 * 32 + __builtin_ctz(mask);
  emulator::wait(emulator::of_lanes[first], __builtin_popcount(mask));
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  static T posted[1024];
  posted[threadIdx.x] = value;
  __syncwarp(lanes);
  value = posted[threadIdx.x ^ mask];
  __syncwarp(lanes);
  return value;
}
