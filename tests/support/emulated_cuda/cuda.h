// Just enough of CUDA to run a kernel on the CPU, one block at a time. Each thread is a coroutine
// that runs until it must wait at a barrier. They take turns in alternating order, which exposes most races.

#include <setjmp.h>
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
#define __shared__ static
#define __constant__ static const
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
static double2 block_memory[1 << 14];

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double rhypot(double x, double y) { return 1 / hypot(x, y); }
inline void sincospi(double x, double* sine, double* cosine) { sincos(M_PI * remainder(x, 2), sine, cosine); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline int __double2hiint(double x) { return __builtin_bit_cast(long long, x) >> 32; }

namespace emulator {

constexpr size_t STACK_BYTES = 1 << 15;
// A context only starts a thread. After that it moves by jumps, since swapcontext makes a system call.
static jmp_buf scheduler, threads[1024];
static bool started[1024], finished[1024];
static void (*body)();

struct Barrier {
  unsigned arrived, round;
};
static Barrier of_block, of_lanes[1024];  // the latter by the first thread of a mask
static std::pair<Barrier*, unsigned> awaited[1024];

__attribute__((noinline)) inline void wait(Barrier& barrier, unsigned members) {
  awaited[threadIdx.x] = {&barrier, barrier.round};
  if (++barrier.arrived == members) barrier = {0, barrier.round + 1};
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

inline bool can_run(unsigned t) {
  return !finished[t] && (!awaited[t].first || awaited[t].first->round != awaited[t].second);
}

__attribute__((noinline)) inline void give_turn(unsigned t) {
  static char stacks[1024][STACK_BYTES];
  if (_setjmp(scheduler)) return;
  if (std::exchange(started[t], true)) _longjmp(threads[t], 1);
  static ucontext_t first;
  getcontext(&first);
  first.uc_stack = {stacks[t], 0, STACK_BYTES};
  makecontext(&first, [] { body(), finished[threadIdx.x] = true, _longjmp(scheduler, 1); }, 0);
  setcontext(&first);
}

inline void run_block() {
  memset(block_memory, 0xff, sizeof block_memory);  // NaN, so that reading it too soon shows
  for (unsigned t = 0; t < blockDim.x; ++t) started[t] = finished[t] = false, awaited[t] = {};
  for (int turn = blockIdx.x; std::count(finished, finished + blockDim.x, false); ++turn) {
    bool is_stuck = true;
    for (unsigned t = 0; t < blockDim.x; ++t) {
      threadIdx.x = turn % 2 ? t : blockDim.x - 1 - t;
      if (can_run(threadIdx.x)) is_stuck = false, give_turn(threadIdx.x);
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

// A copy lands only when it is waited for, so that reading too soon shows.

namespace emulator {
struct Copy {
  void* place;
  const void* source;
  int bytes, age;
};
static std::vector<Copy> copies[1024];
}  // namespace emulator

template <int BYTES>
void copy_later(void* place, const void* source) {
  emulator::copies[threadIdx.x].push_back({place, source, BYTES, 0});
}
inline void copy_or_zero_later(void* place, const void* source, bool is_copied) {
  static const char zeros[16] = {};
  copy_later<16>(place, is_copied ? source : zeros);
}
template <bool IS_TRANSPOSED>
void load_matrices(unsigned (&pairs)[4], const void* row) {
  static const unsigned short* posted[1024];
  posted[threadIdx.x] = static_cast<const unsigned short*>(row);
  __syncwarp();
  const int group = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    const auto rows = posted + threadIdx.x / 32 * 32 + 8 * i;
    const auto entry = [&](int j) { return unsigned(IS_TRANSPOSED ? rows[j][group] : rows[group][j]); };
    pairs[i] = entry(first) | entry(first + 1) << 16;
  }
  __syncwarp();
}
inline void close_copy_group() {
  for (auto& copy : emulator::copies[threadIdx.x]) ++copy.age;
}
template <int LEFT>
void wait_for_copy_groups() {
  auto& own = emulator::copies[threadIdx.x];
  for (; !own.empty() && own[0].age > LEFT; own.erase(own.begin()))
    memcpy(own[0].place, own[0].source, own[0].bytes);
}
template <class T>
T load_streaming(const T* place) {
  return *place;
}

template <class T>
void store_streaming(T* place, T value) {
  *place = value;
}

// The tensor cores, with the layout of operands that the PTX manual gives. As theirs do, TF32 operands
// lose their last 13 bits and float sums are rounded towards 0.

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned short half_bits(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
inline float half_value(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
template <class T>
void atomicAdd(T* sum, T term) { *sum += term; }
inline unsigned half_pair(float first, float second) { return half_bits(first) | half_bits(second) << 16; }
inline unsigned bfloat_pair(float first, float second) {
  const auto rounded = [](unsigned bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
  return rounded(__float_as_uint(first)) | rounded(__float_as_uint(second)) << 16;
}
inline float quick_exp2(float x) { return exp2f(x); }

namespace emulator {

struct Operands {
  double a[16][16], b[16][8];
};
static Operands posted_by_warp[32];

template <class Sum, class Post>
void multiply(Sum* sums, int count, int terms, Post post) {
  Operands& own = posted_by_warp[threadIdx.x / 32];
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  post(own, group, member);
  __syncwarp();
  for (int i = 0; i < count; ++i) {
    double sum = sums[i];
    for (int k = 0; k < terms; ++k) sum += own.a[group + i / 2 * 8][k] * own.b[k][2 * member + i % 2];
    sums[i] = fabs(Sum(sum)) > fabs(sum) && isfinite(Sum(sum)) ? std::nextafter(Sum(sum), Sum(0)) : sum;
  }
  __syncwarp();
}

}  // namespace emulator

inline void mma_tf32_m16n8k8(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  emulator::multiply(sums, 4, 8, [&](auto& own, int g, int t) {
    for (int i = 0; i < 4; ++i) own.a[g + i % 2 * 8][t + i / 2 * 4] = __uint_as_float(a[i] >> 13 << 13);
    for (int i = 0; i < 2; ++i) own.b[t + 4 * i][g] = __uint_as_float(b[i] >> 13 << 13);
  });
}

template <class Widen>
void mma_m16n8k16(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2], Widen widen) {
  const auto entry = [&](const unsigned* pairs, int i) { return widen(pairs[i / 2] >> i % 2 * 16); };
  emulator::multiply(sums, 4, 16, [&](auto& own, int g, int t) {
    for (int i = 0; i < 8; ++i) own.a[g + i / 2 % 2 * 8][2 * t + i % 2 + i / 4 * 8] = entry(a, i);
    for (int i = 0; i < 4; ++i) own.b[2 * t + i % 2 + i / 2 * 8][g] = entry(b, i);
  });
}

inline void mma_f16_m16n8k16(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  mma_m16n8k16(sums, a, b, [](unsigned short bits) { return double(__builtin_bit_cast(_Float16, bits)); });
}

inline void mma_bf16_m16n8k16(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  mma_m16n8k16(sums, a, b, [](unsigned short bits) { return double(__uint_as_float(bits << 16)); });
}

inline void mma_f64_m8n8k4(double& first, double& second, double a, double b) {
  double sums[] = {first, second};
  emulator::multiply(sums, 2, 4, [&](auto& own, int g, int t) { own.a[g][t] = a, own.b[t][g] = b; });
  first = sums[0], second = sums[1];
}

inline void mma_f64_m16n8k4(double& c0, double& c1, double& c2, double& c3, double a0, double a1, double b) {
  double sums[] = {c0, c1, c2, c3};
  emulator::multiply(sums, 4, 4, [&](auto& own, int g, int t) { own.a[g][t] = a0, own.a[g + 8][t] = a1, own.b[t][g] = b; });
  c0 = sums[0], c1 = sums[1], c2 = sums[2], c3 = sums[3];
}
