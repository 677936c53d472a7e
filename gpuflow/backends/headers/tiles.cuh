// Tiles of 16 x 16 entries, as a warp holds them. Lane l has a quad, four neighbouring entries from
// column 4 (l % 4), in each of the rows l / 4 and l / 4 + 8.
//
// Macros: BITS, of the floating-point type; ALIGNED, whether every row's length is a multiple of 4;
// TILE, NO_PATTERN and WHOLE_PATTERN.

#include "intrinsics.cuh"

using Half = unsigned short;  // only its bits

#if BITS == 64
using Entry = double;
using Sum = double;
#elif BITS == 32
using Entry = float;
using Sum = float;
#else
using Entry = Half;
using Sum = float;
#endif

template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Pack {
  T x[COUNT];
};

using Quad = Pack<Entry, 4>;

// A bit for each entry, row by row.
struct Pattern {
  unsigned short rows[TILE];
};

__device__ inline int lane_row() { return threadIdx.x % 32 / 4; }
__device__ inline int lane_column() { return threadIdx.x % 4 * 4; }

// The entries whose bits are set, and 0 for the others, which may be NaN or past the matrix's edge.
template <int COUNT, class T>
__device__ inline Pack<T, COUNT> load(const T* entries, unsigned bits) {
  Pack<T, COUNT> pack{};
  bits &= (1 << COUNT) - 1;
  if (ALIGNED && bits) pack = *reinterpret_cast<const Pack<T, COUNT>*>(entries);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pack.x[i] = bits >> i & 1 ? (ALIGNED ? pack.x[i] : entries[i]) : T(0);
  return pack;
}

// If ALIGNED, all four unless no bit is set.
template <class T>
__device__ inline void store(T* entries, Pack<T, 4> quad, unsigned bits) {
  if (ALIGNED && bits & 15) store_streaming(reinterpret_cast<Pack<T, 4>*>(entries), quad);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (!ALIGNED && bits >> i & 1) entries[i] = quad.x[i];
}
