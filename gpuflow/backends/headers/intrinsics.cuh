// Instructions of compute capability 8.0. The tests' emulator has its own version of each.

#ifdef __CUDACC__

// From global to shared memory, without waiting.
template <int BYTES>
__device__ inline void copy_later(void* place, const void* source) {
  const unsigned address = __cvta_generic_to_shared(place);
  if constexpr (BYTES == 8) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address), "l"(source) : "memory");
  } else {
#pragma unroll
    for (int k = 0; k < BYTES; k += 16)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address + k),
                   "l"((const char*)source + k) : "memory");
  }
}

// 16 bytes in the same way, or zeros without reading the source.
__device__ inline void copy_or_zero_later(void* place, const void* source, bool is_copied) {
  const unsigned address = __cvta_generic_to_shared(place);
  asm volatile("{ .reg .pred zero; setp.eq.u32 zero, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, zero; }"
               ::"r"(address), "l"(source), "r"(unsigned(is_copied)) : "memory");
}

// Four matrices of 8 x 8 entries of 16 bits, from shared memory. Lane l gives row l % 8 of matrix l / 8, and
// gets from each matrix, or from its transpose, the pair in row l / 4 and column 2 (l % 4).
template <bool IS_TRANSPOSED>
__device__ inline void load_matrices(unsigned (&pairs)[4], const void* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  if constexpr (IS_TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
}

__device__ inline void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int LEFT>
__device__ inline void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
}

// For what is not read again soon, and so should not push operands out of the cache.
template <class T>
__device__ inline void store_streaming(T* place, T value) {
  if constexpr (sizeof(T) == 16) __stcs((int4*)place, reinterpret_cast<int4&>(value));
  else if constexpr (sizeof(T) == 8) __stcs((int2*)place, reinterpret_cast<int2&>(value));
  else *place = value;
}

template <class T>
__device__ inline T load_streaming(const T* place) {
  static_assert(sizeof(T) == 16);
  const int4 bits = __ldcs((const int4*)place);
  return reinterpret_cast<const T&>(bits);
}

// These add a warp's product to a lane's sums, with the operands in the order of the PTX manual.

__device__ inline void mma_tf32_m16n8k8(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

__device__ inline void mma_f16_m16n8k16(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

__device__ inline void mma_bf16_m16n8k16(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

__device__ inline void mma_f64_m8n8k4(double& first, double& second, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(first), "+d"(second)
      : "d"(a), "d"(b));
}

// This one needs compute capability 9.0. It is two of the one above, with the same b.
__device__ inline void mma_f64_m16n8k4(double& c0, double& c1, double& c2, double& c3, double a0,
                                       double a1, double b) {
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(c0), "+d"(c1), "+d"(c2), "+d"(c3)
      : "d"(a0), "d"(a1), "d"(b));
}

__device__ inline unsigned short half_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ inline float half_value(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Two rounded numbers, as they lie in memory.

__device__ inline unsigned half_pair(float first, float second) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

__device__ inline unsigned bfloat_pair(float first, float second) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

// Within two roundings, and 0 in place of a subnormal number.
__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#endif
