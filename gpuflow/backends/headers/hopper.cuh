// Instructions of compute capability 9.0: bulk tensor copies, and products by four warps together.
//
// Macros: BFLOAT, whether entries are bfloat16 and not float16.

// 64 rows of 64 entries. The 16-byte chunk j of row r lies at place j ^ r % 8, as the copies put it there and
// as the products read it.
struct alignas(1024) Panel {
  uint4 chunks[64][8];
  __device__ uint4& at(int row, int chunk) { return chunks[row][chunk ^ row % 8]; }
};

// As the driver encodes it.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

__device__ inline unsigned shared_address(const void* place) { return __cvta_generic_to_shared(place); }

// Ordinary writes to shared memory come before what the copy engine and the products do next.
__device__ inline void publish_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Of a block's first or second. A number in a register would claim all sixteen barriers.
__device__ inline void sync_warpgroup(int number) {
  if (number == 0) asm volatile("bar.sync 1, 128;" ::: "memory");
  else asm volatile("bar.sync 2, 128;" ::: "memory");
}

// Each of its phases ends when the bytes that were announced have arrived.
struct Arrival {
  unsigned long long state;

  __device__ void reset() { asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(this))); }

  __device__ void announce(unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // The map's box at this place in a stack of matrices. What lies outside a matrix arrives as 0.
  __device__ void copy(void* place, const TensorMap& map, int matrix, int row, int column) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
        ::"r"(shared_address(place)), "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(this))
        : "memory");
  }

  __device__ void wait(int phase) {
    unsigned is_over;
    do {
      asm volatile("{ .reg .pred over; mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2;"
                   " selp.u32 %0, 1, 0, over; }"
                   : "=r"(is_over) : "r"(shared_address(this)), "r"(phase & 1) : "memory");
    } while (!is_over);
  }
};

// A lane's part of a 64 x 64 product. Entry i is in the warp's row lane / 4 + 8 (i / 2 % 2), and in the column
// 8 (i / 4) + 2 (lane % 4) + i % 2. Neighbours, rounded and paired, are its part of a left factor.
using Sums = float[32];
using Pairs = unsigned[16];

// Eight rows make a group of 1024 bytes, which is then the stride in either direction.
__device__ inline unsigned long long descriptor(const Panel& panel) {
  constexpr unsigned long long STRIDE = 1024 / 16, SWIZZLED_BY_128 = 1;
  return (shared_address(&panel) / 16 & 0x3fff) | STRIDE << 16 | STRIDE << 32 | SWIZZLED_BY_128 << 62;
}

#if BFLOAT
#define PRODUCT "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
#else
#define PRODUCT "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
#endif
#define SUM_NAMES                                                                                      \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
  "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define FOUR_SUMS(x, i) "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3])
#define SUMS(x)                                                                                         \
  FOUR_SUMS(x, 0), FOUR_SUMS(x, 4), FOUR_SUMS(x, 8), FOUR_SUMS(x, 12), FOUR_SUMS(x, 16), FOUR_SUMS(x, 20), \
      FOUR_SUMS(x, 24), FOUR_SUMS(x, 28)

// The compiler does not know that a product goes on after its instruction, so sums are pinned around it.
__device__ inline void pin(Sums& sums) { asm volatile("" : SUMS(sums)::"memory"); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void close_product_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int LEFT>
__device__ inline void wait_for_product_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// Starts sums = a b^T, for rows that are so many panels wide.
template <int PANELS>
__device__ inline void start_product_of_rows(Sums& sums, const Panel (&a)[PANELS], const Panel (&b)[PANELS]) {
  const unsigned long long first_a = descriptor(a[0]), first_b = descriptor(b[0]);
#pragma unroll
  for (int step = 0; step < 4 * PANELS; ++step) {
    const int ahead = (step / 4 * sizeof(Panel) + step % 4 * 32) / 16;
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %34, 0; " PRODUCT SUM_NAMES "%32, %33, adds, 1, 1, 0, 0; }"
                 : SUMS(sums) : "l"(first_a + ahead), "l"(first_b + ahead), "r"(step));
  }
}

// Starts sums += a b.
__device__ inline void start_adding_product(Sums& sums, const Pairs& a, const Panel& b) {
  const unsigned long long first = descriptor(b);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, 1, 0; " PRODUCT SUM_NAMES
                 "{%32, %33, %34, %35}, %36, adds, 1, 1, 1; }"
                 : SUMS(sums)
                 : "r"(a[4 * step]), "r"(a[4 * step + 1]), "r"(a[4 * step + 2]), "r"(a[4 * step + 3]),
                   "l"(first + step * (16 * 128 / 16)));
  }
}
