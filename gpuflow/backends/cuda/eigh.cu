// Eigenvalues and eigenvectors of Hermitian matrices that fit in shared memory: tridiagonal form, then
// QR steps with Wilkinson's shift. The vectors take the matrix's own place.
//
// One team owns one matrix. Lane k owns column k until the QR steps, and row k in them. Lane 0 alone
// works on the tridiagonal matrix.
//
// Matrices are row-major. Eigenvalues come out ascending, with vectors in columns. A matrix that is not
// finite, or does not converge, gives NaN.
//
// Macros: those of householder.cuh; SINGLE, the precision of what is read and written; CHECKS. With that, a
// matrix that is not solved, or is not Hermitian, is flagged, and each vector's first entry of at least
// NEARLY_LARGEST times the largest weight is made real and positive.

#include "rotations.cuh"
#include "tridiagonal.cuh"

constexpr int MOST_SWEEPS = 30 * N;

#if SINGLE
using Stored = Single;
using StoredValue = float;
// A float that is subnormal is read as 0, and the eigenvalues must not overflow.
constexpr double LEAST_SCALE = 1e-24, LARGEST_SCALE = 1e35;
#else
using Stored = Number;
using StoredValue = double;
[[maybe_unused]] constexpr double LEAST_SCALE = 1e-280, LARGEST_SCALE = 1e300;
#endif

struct Shared {
  Reduction r;
  Number below[N];  // the direction of the entry under each diagonal one
  union {
    Rotation rotations[N];
    double numbers[N];
    int order[N];
  };
  double d[N], e[N];
  Range block;
};

// Scales by the power of two that makes the largest entry about 1. Returns the factor that undoes that,
// or infinity if the matrix is not finite or departs too far from its Hermitian part.
__device__ inline double load(Shared& s, const Stored* a, int lane, double departure) {
  const double INFINITE = __longlong_as_double(0x7ffLL << 52);
  double largest = 1e-300;
#pragma unroll 8
  for (int i = 0; i < N && lane < N; ++i) {
    const Number entry = s.r.g[i][lane] = a[i * N + lane];
    const double size = rough_modulus(0.5 * entry);
    largest = size <= largest ? largest : isfinite(size) ? size : INFINITE;
  }
  largest = team_largest(largest, s.numbers);
  if (!isfinite(largest)) return largest;
  const double scale = ldexp(1.0, ilogb(largest)), half = 0.5 / scale;
  double excess = 0;  // of the squared norm of the anti-Hermitian part, over what it may be
  for (int i = 0; i <= lane && lane < N; ++i) {
    const Number upper = half * s.r.g[i][lane], lower = half * conjugate(s.r.g[lane][i]), mean = upper + lower;
    s.r.g[i][lane] = mean, s.r.g[lane][i] = conjugate(mean);
    excess += (i < lane ? 2 : 1) * (4 * squared_modulus(upper - lower) - departure * departure * squared_modulus(mean));
  }
#if CHECKS
  if (team_sum(excess, s.r.sums) > 0 || scale < LEAST_SCALE || scale > LARGEST_SCALE) return INFINITE;
#endif
  return scale;
}

// Replaces the reflectors, each in its own row, by their product. Each column then gets the phase that
// makes the tridiagonal matrix real.
__device__ inline void form_basis(Shared& s, int lane) {
  auto& q = s.r.g;
  for (int k = N - 2; k >= -1; --k) {
    if (k < lane && lane < N) q[k + 1][lane] = q[lane][k + 1] = double(lane == k + 1);
    team_sync();
    if (0 <= k && k < lane && lane < N) {
      Number sum = 0;
#pragma unroll 4
      for (int i = k + 1; i < N; ++i) sum = plus_product(sum, conjugate(q[k][i]), q[i][lane]);
#pragma unroll 4
      for (int i = k + 1; i < N; ++i) q[i][lane] = plus_product(q[i][lane], q[k][i], -sum);
    }
    team_sync();
  }
  if (lane < N) {
    Number phase = 1;
    for (int k = 0; k < lane; ++k) phase = phase * s.below[k];
    phase = COMPLEX ? direction(phase) : phase;
    for (int i = 0; i < N; ++i) q[i][lane] = phase * q[i][lane];
    s.d[lane] = s.r.links[lane].diagonal;
    s.e[lane] = lane < N - 1 ? sqrt(s.r.links[lane + 1].coupling) : 0;
  }
  team_sync();
}

// Sweeps the last block up to `last` that is not diagonal yet, and returns it. At the end that is row 0.
__device__ inline Range sweep(Shared& s, int last, double negligible) {
  double *const d = s.d, *const e = s.e;
  while (last > 0 && fabs(e[last - 1]) <= negligible) --last;
  if (last == 0) return {0, 0};
  int first = last - 1;
  while (first > 0 && fabs(e[first - 1]) > negligible) --first;
  if (first > 0) e[first - 1] = 0;
  const double half = (d[last - 1] - d[last]) / 2, square = e[last - 1] * e[last - 1];
  const double shift = d[last] - square / (half + copysign(sqrt(half * half + square), half));
  double diagonal = d[first], beside = e[first], lead = diagonal - shift, bulge = beside, length;
  for (int k = first; k < last; ++k) {
    const double next_diagonal = d[k + 1], next_beside = e[k + 1];
    const Rotation g = s.rotations[k] = rotation_of(lead, bulge, length);
    if (k > first) e[k - 1] = length;
    const double moved = g.s * (next_diagonal - diagonal) + 2 * g.c * beside;
    d[k] = diagonal + g.s * moved, diagonal = next_diagonal - g.s * moved;
    lead = g.c * moved - beside, bulge = g.s * next_beside, beside = g.c * next_beside;
  }
  e[last - 1] = lead, d[last] = diagonal;
  return {first, last};
}

// Returns whether it converged.
__device__ inline bool diagonalise(Shared& s, int lane) {
  const double norm = team_largest(lane < N ? fmax(fabs(s.d[lane]), s.e[lane]) : 0, s.numbers);
  Range block{0, N - 1};
  for (int sweeps = 0; sweeps < MOST_SWEEPS; ++sweeps) {
    if (lane == 0) s.block = sweep(s, block.last, EPSILON / 2 * norm);
    team_sync();
    block = s.block;
    if (block.last == 0) return true;
    if (lane < N) rotate_row<1>(s.r.g[lane], s.rotations, block);
    team_sync();
  }
  return false;
}

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Shared>;

__device__ inline Number fixing_phase(Shared& s, int column) {
#if CHECKS
  double largest = 0;
  for (int i = 0; i < N; ++i) largest = fmax(largest, squared_modulus(s.r.g[i][column]));
  int pivot = 0;
  while (squared_modulus(s.r.g[pivot][column]) < NEARLY_LARGEST * largest) ++pivot;
  return COMPLEX ? direction(conjugate(s.r.g[pivot][column])) : copysign(1.0, real_part(s.r.g[pivot][column]));
#else
  return 1;
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS)
    eigh(long long count, const Stored* __restrict__ matrices, StoredValue* values, Stored* vectors
#if CHECKS
         , double departure, bool* is_left
#endif
    ) {
  const long long index = team_number();
  if (index >= count) return;
  Shared& s = team_memory<Shared>();
  const int lane = team_lane();
  values += index * N + lane, vectors += index * N * N + lane;
#if !CHECKS
  constexpr double departure = 0;
#endif

  const double scale = load(s, matrices + index * N * N, lane, departure);
  bool is_solved = isfinite(scale);
  if (is_solved) {
    tridiagonalise(s.r, lane, [&](int k, Reflector reflector, Number v) {
      s.r.g[k][lane] = v;
      if (lane == k + 1) s.below[k] = COMPLEX ? direction(-reflector.shift) : copysign(1.0, -real_part(reflector.shift));
    });
    form_basis(s, lane);
    is_solved = diagonalise(s, lane);
  }
  if (is_solved && lane < N) {
    int rank = 0;
    for (int k = 0; k < N; ++k) rank += s.d[k] < s.d[lane] || (s.d[k] == s.d[lane] && k < lane);
    s.order[rank] = lane;
  }
  team_sync();
  if (lane >= N) return;
#if CHECKS
  if (!is_solved) is_left[index] = true;
#endif
  const int column = is_solved ? s.order[lane] : 0;
  const Number phase = is_solved ? fixing_phase(s, column) : nan("");
  *values = is_solved ? scale * s.d[column] : nan("");
  for (int i = 0; i < N; ++i) vectors[i * N] = CHECKS || !is_solved ? phase * s.r.g[i][column] : s.r.g[i][column];
}
