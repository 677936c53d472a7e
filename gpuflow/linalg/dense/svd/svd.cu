// The singular value decomposition by Golub and Kahan's method: bidiagonal form, then shifted QR, and
// bisection to polish the values.
//
// One team owns one matrix, column-major, with V as N more rows below it. That is in shared memory if it
// fits, and else in `workspace`. Lanes own rows while columns are combined, and WIDTH lanes share a
// column while rows are. Lane 0 alone works on the bidiagonal matrix.
//
// Matrices are row-major and finite, with no fewer rows than columns. One that does not converge gives
// NaN values.
//
// Macros: ROWS; N, the columns; and, each 0 or 1, COMPLEX and VECTORS.

#include "svd_bidiagonal.cuh"
#include "team.cuh"

struct Scratch {
  union {
    Rotations rotations;
    Number line[N];
    double numbers[TEAM];
    int order[N];
  };
  Number weights[N];
  Bidiagonal b, before_sweeps;
  double sums[WARPS];
  Range block;
};

constexpr int ALL_ROWS = ROWS + VECTORS * N;
constexpr bool IS_SHARED = TEAM_BYTES<Scratch> + sizeof(Number) * N * (ALL_ROWS | 1) <= SHARED_LIMIT;
constexpr bool IS_TALL = ROWS >= 4 * N && ROWS >= 2 * WARP;
constexpr int WIDTH = IS_SHARED && !IS_TALL ? 1 : WARP;
// Odd where lanes own columns, so that they use different banks.
constexpr int STRIDE = WIDTH == 1 ? ALL_ROWS | 1 : ALL_ROWS;

struct Shared : Scratch {
  Number entries[IS_SHARED ? N * STRIDE : 1];
};

struct Work {
  Number* matrix;
  Shared& s;
  int lane;
  __device__ Number& a(int row, int column) const { return matrix[column * STRIDE + row]; }
};

// Scales by the power of two that makes the largest entry about 1, and returns the factor that undoes it.
__device__ inline double load(const Work& w, const Number* input) {
  double largest = 1e-300;
  for (int k = w.lane; k < ROWS * N; k += TEAM) largest = fmax(largest, rough_modulus(input[k]));
  const double scale = ldexp(1.0, ilogb(team_largest(largest, w.s.numbers))), factor = 1 / scale;
  for (int k = w.lane; k < ROWS * N; k += TEAM) w.a(k / N, k % N) = factor * input[k];
  for (int k = w.lane; k < VECTORS * N * N; k += TEAM) w.a(ROWS + k % N, k / N) = double(k % N == k / N);
  team_sync();
  return scale;
}

// The adjoint of I - weight v v^H takes a vector to (image, 0, ...).
struct Reflector {
  Number weight;
  double image;
};

// Replaces the vector by v, which starts with 1.
__device__ inline Reflector make_reflector(const Work& w, Number* x, int length) {
  const Number head = x[0];
  double square = 0;
  for (int i = w.lane; i < length; i += TEAM) square += squared_modulus(x[i]);
  square = team_sum(square, w.s.sums);
  const bool is_zero = square <= NEGLIGIBLE * NEGLIGIBLE;
  const double image = is_zero ? 0 : -copysign(sqrt(square), real_part(head));
  const Number factor = is_zero ? 0 : reciprocal(head - image);
  for (int i = w.lane; i < length; i += TEAM) x[i] = i ? factor * x[i] : 1;
  team_sync();
  return {is_zero ? 0 : Number(1) - 1 / image * head, image};
}

// In runs, since the roundings of one long sum of like terms add up.
template <int STEP, class AddTerm>
__device__ inline Number total(int first, int end, AddTerm add_term) {
  constexpr int RUN = 8;
  Number sum = 0;
  for (; first < end; first += RUN * STEP) {
    Number part = 0;
#pragma unroll
    for (int i = first; i < first + RUN * STEP; i += STEP)
      if (i < end) part = add_term(part, i);
    sum = sum + part;
  }
  return sum;
}

// Reflects the columns after k, with v in column k.
__device__ inline void reflect_columns(const Work& w, int k, Number weight) {
  const Number* __restrict__ v = &w.a(0, k);
  for (int j = k + 1 + w.lane / WIDTH; j < N; j += TEAM / WIDTH) {
    Number* __restrict__ column = &w.a(0, j);
    const auto term = [&](Number sum, int i) { return plus_product(sum, conjugate(v[i]), column[i]); };
    const Number sum = -weight * lanes_sum<WIDTH>(total<WIDTH>(k + w.lane % WIDTH, ROWS, term));
#pragma unroll 4
    for (int i = k + w.lane % WIDTH; i < ROWS; i += WIDTH) column[i] = plus_product(column[i], v[i], sum);
  }
  team_sync();
}

// Reflects the rows after k and those of V, with v in `line`.
__device__ inline void reflect_rows(const Work& w, int k, Number weight) {
  const Number* __restrict__ v = w.s.line;
  for (int i = k + 1 + w.lane; i < ALL_ROWS; i += TEAM) {
    Number* __restrict__ row = &w.a(i, 0);
    const auto term = [&](Number sum, int j) { return plus_product(sum, row[j * STRIDE], v[j]); };
    const Number sum = -weight * total<1>(k + 1, N, term);
#pragma unroll 8
    for (int j = k + 1; j < N; ++j) row[j * STRIDE] = plus_product(row[j * STRIDE], sum, conjugate(v[j]));
  }
  team_sync();
}

__device__ inline void bidiagonalise(const Work& w) {
  for (int k = 0; k < N; ++k) {
    const Reflector left = make_reflector(w, &w.a(k, k), ROWS - k);
    if (w.lane == 0) w.s.b.diagonal[k] = left.image, w.s.weights[k] = left.weight;
    reflect_columns(w, k, conjugate(left.weight));
    if (k == N - 1) break;
    for (int j = k + 1 + w.lane; j < N; j += TEAM) w.s.line[j] = conjugate(w.a(k, j));
    team_sync();
    const Reflector right = make_reflector(w, &w.s.line[k + 1], N - k - 1);
    if (w.lane == 0) w.s.b.above[k] = right.image;
    reflect_rows(w, k, right.weight);
  }
}

// Replaces the left reflectors by their product, the last one first.
__device__ inline void form_u(const Work& w) {
  for (int k = N - 1; k >= 0; --k) {
    const Number weight = w.s.weights[k];
    reflect_columns(w, k, weight);
    for (int i = w.lane; i < ROWS; i += TEAM)
      w.a(i, k) = i < k ? 0 : Number(double(i == k)) - weight * w.a(i, k);
    team_sync();
  }
}

// Returns whether it converged.
__device__ inline bool diagonalise(const Work& w) {
  Iteration iteration(w.s.b);
  if (w.lane == 0) w.s.before_sweeps = w.s.b;
  team_sync();
  while (true) {
    if (w.lane == 0) w.s.block = iteration.sweep(w.s.b, w.s.rotations);
    team_sync();
    const Range block = w.s.block;
    if (block.first == block.last) return block.last == 0;
    for (int i = w.lane; i < VECTORS * ALL_ROWS; i += TEAM)
      rotate_row<STRIDE>(&w.a(i, 0), i < ROWS ? w.s.rotations.left : w.s.rotations.right, block);
    team_sync();
  }
}

__device__ inline void sort_by_size(const Work& w) {
  const double* d = w.s.b.diagonal;
  for (int k = w.lane; k < N; k += TEAM) {
    int rank = 0;
    for (int j = 0; j < N; ++j) rank += fabs(d[j]) > fabs(d[k]) || (fabs(d[j]) == fabs(d[k]) && j < k);
    w.s.order[rank] = k;
  }
  team_sync();
}

__device__ inline void write_values(const Work& w, double scale, double* values) {
  const double* d = w.s.b.diagonal;
  double* sorted = w.s.b.above;
  for (int k = w.lane; k < N; k += TEAM)
    sorted[k] = polished(w.s.before_sweeps, k, fabs(d[w.s.order[k]]), EPSILON * fabs(d[w.s.order[0]]));
  team_sync();
  // Polishing may have swapped two values that are within a rounding of each other.
  for (int k = 1; k < N && w.lane == 0; ++k) sorted[k] = fmin(sorted[k], sorted[k - 1]);
  team_sync();
  for (int k = w.lane; k < N; k += TEAM) values[k] = scale * sorted[k];
}

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Shared, IS_SHARED ? 0 : sizeof(Number) * N * STRIDE>;

extern "C" __global__ void __launch_bounds__(THREADS)
    svd(long long count, const Number* __restrict__ matrices, Number* workspace, double* values,
        Number* u, Number* vh) {
  const long long index = team_number();
  if (index >= count) return;
  Shared& s = team_memory<Shared>();
  const Work w{IS_SHARED ? s.entries : workspace + index * N * STRIDE, s, team_lane()};

  const double scale = load(w, matrices + index * ROWS * N);
  bidiagonalise(w);
  if (VECTORS) form_u(w);
  if (!diagonalise(w)) {
    for (int k = w.lane; k < N; k += TEAM) values[index * N + k] = nan("");
    return;
  }
  sort_by_size(w);
  write_values(w, scale, values + index * N);
  for (int k = w.lane; k < VECTORS * ROWS * N; k += TEAM)
    u[index * ROWS * N + k] = w.a(k / N, s.order[k % N]);
  for (int k = w.lane; k < VECTORS * N * N; k += TEAM) {
    const int column = s.order[k / N];
    vh[index * N * N + k] = copysign(1.0, s.b.diagonal[column]) * conjugate(w.a(ROWS + k % N, column));
  }
}
