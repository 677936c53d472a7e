// LEVELS neighbouring eigenvalues of real tridiagonal matrices by bisection, and if asked their vectors by
// inverse iteration.
//
// One team owns one matrix, and a lane one level. Levels that are closer than `gap` form a cluster, whose
// vectors are made orthogonal after each iteration. The others are orthogonal to a rounding over their
// distance. Vectors come out as (N, LEVELS). A level is NaN if its matrix is not finite, its residual is too
// large, or a cluster is so long that another method is faster.
//
// Macros: those of householder.cuh; LEVELS; VECTORS.

#include "bisection.cuh"

// These are in units in which the eigenvalues are within 1 of 0.
constexpr double LEAST_PIVOT = 1e-18, LARGEST_RESIDUAL = 16 * EPSILON;
// A shift right on a multiple eigenvalue would favour one of its vectors by chance, in every lane alike.
constexpr double OFFSET = 2 * EPSILON;
constexpr int LONGEST_CLUSTER = 128;

struct Shared {
  Link links[N];
  double beside[N + 1];  // the entry before each diagonal one
  double values[LEVELS], scratch[LEVELS];
};

// Of the eliminated rows: the two entries after the diagonal, over that on it.
using Ratios = double2[N][LEVELS];

// A lane's vector. It is scaled only when it is next read.
struct Column {
  double* entries;
  double squared_length;
  __device__ double& operator[](int i) const { return entries[i * LEVELS]; }
};

// From -1 to 1, by a hash of the place.
__device__ inline double scattered(unsigned row, unsigned column) {
  unsigned bits = row * 0x9e3779b1u ^ (column + 1) * 0x85ebca6bu;
  bits = (bits ^ bits >> 16) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return int(bits ^ bits >> 16) / 2147483648.0;
}

// Replaces z by the solution of (T - shift) y = z, by elimination with pivoting.
template <bool IS_FIRST>
__device__ inline void solve(const Shared& s, double shift, Column& z, double2* ratios, int lane) {
  constexpr int AHEAD = 8;  // rows that are loaded before any is needed
  const double factor = IS_FIRST ? 1 : rsqrt(z.squared_length);
  const auto given = [&](int i) { return IS_FIRST ? scattered(i, lane) : factor * z[min(i, N - 1)]; };
  double diagonal = s.links[0].diagonal - shift, after = s.beside[1], right = given(0);
  for (int first = 1; first < N; first += AHEAD) {
    double rights[AHEAD];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) rights[j] = given(first + j);
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      const int i = first + j;
      if (i >= N) break;
      const double below = s.beside[i], next_diagonal = s.links[i].diagonal - shift, next_after = s.beside[i + 1];
      const bool swaps = below > fabs(diagonal);
      const double inverse = 1 / (swaps ? below : diagonal), lead = swaps ? diagonal : below;
      const double2 ratio{inverse * (swaps ? next_diagonal : after), swaps ? inverse * next_after : 0};
      const double solved = inverse * (swaps ? rights[j] : right);
      ratios[(i - 1) * LEVELS] = ratio, z[i - 1] = solved;
      diagonal = (swaps ? after : next_diagonal) - lead * ratio.x;
      after = (swaps ? 0 : next_after) - lead * ratio.y;
      right = (swaps ? right : rights[j]) - lead * solved;
    }
  }
  double last = z[N - 1] = right / copysign(fmax(fabs(diagonal), LEAST_PIVOT), diagonal), later = 0;
  z.squared_length = last * last;
  for (int first = N - 2; first >= 0; first -= AHEAD) {
    double solved[AHEAD];
    double2 ratio[AHEAD];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) solved[j] = z[max(first - j, 0)], ratio[j] = ratios[max(first - j, 0) * LEVELS];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      if (first - j < 0) break;
      const double entry = z[first - j] = solved[j] - ratio[j].y * later - ratio[j].x * last;
      later = last, last = entry, z.squared_length += entry * entry;
    }
  }
}

// Gram-Schmidt in all clusters at once. `place` is the lane's in its cluster, or -1 if it has no level.
__device__ inline void orthogonalise(Shared& s, Column& z, int lane, int place, int last_place) {
  for (int step = 0; step < last_place; ++step) {
    if (place == step) s.scratch[lane] = z.squared_length;
    team_sync();
    if (place <= step) continue;
    const Column earlier{z.entries - (place - step), s.scratch[lane - (place - step)]};
    double overlap = 0;
#pragma unroll 8
    for (int i = 0; i < N; ++i) overlap += earlier[i] * z[i];
    overlap /= earlier.squared_length, z.squared_length = 0;
    constexpr int AHEAD = 8;
    for (int first = 0; first < N; first += AHEAD) {
      double entries[AHEAD];
#pragma unroll
      for (int j = 0; j < AHEAD; ++j) entries[j] = z[min(first + j, N - 1)] - overlap * earlier[min(first + j, N - 1)];
#pragma unroll
      for (int j = 0; j < AHEAD; ++j)
        if (first + j < N) z[first + j] = entries[j], z.squared_length += entries[j] * entries[j];
    }
  }
  team_sync();
}

// Gives z unit length. Returns the length of (T - value) z.
__device__ inline double finish(const Shared& s, double value, Column& z) {
  constexpr int AHEAD = 8;
  const double factor = rsqrt(z.squared_length);
  double before = 0, entry = factor * z[0], squared_residual = 0;
  for (int first = 0; first < N; first += AHEAD) {
    double next[AHEAD];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) next[j] = factor * z[min(first + j + 1, N - 1)];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      const int i = first + j;
      if (i >= N) break;
      const double residual = s.beside[i] * before + (s.links[i].diagonal - value) * entry + s.beside[i + 1] * next[j];
      squared_residual += residual * residual;
      before = z[i] = entry, entry = next[j];
    }
  }
  return sqrt(squared_residual);
}

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Shared, VECTORS ? sizeof(Ratios) : 0>;

extern "C" __global__ void __launch_bounds__(THREADS)
    tridiagonal_levels(long long count, int first, double gap, const Link* matrices, Ratios* workspace,
                       double* values, double* vectors) {
  const long long index = team_number();
  if (index >= count) return;
  Shared& s = team_memory<Shared>();
  const int lane = team_lane();
  for (int k = lane; k < N; k += TEAM) s.links[k] = matrices[index * N + k];
  team_sync();
  const double scale = normalise(s.links);
  const bool has_level = lane < LEVELS;
  const double value = has_level ? eigenvalue(s.links, first + lane) : 0;
  bool is_good = true;
  if (VECTORS && isfinite(scale)) {
    for (int k = lane; k <= N; k += TEAM) s.beside[k] = k % N ? fmax(sqrt(s.links[k].coupling), LEAST_PIVOT) : 0;
    if (has_level) s.values[lane] = value;
    team_sync();
    int place = has_level ? 0 : -1;
    while (has_level && place < lane && s.values[lane - place] - s.values[lane - place - 1] < gap) ++place;
    const int last_place = team_largest(place, s.scratch);
    is_good = last_place < LONGEST_CLUSTER;
    Column z{vectors + index * N * LEVELS + lane, 0};
    double2* ratios = &workspace[index][0][has_level ? lane : 0];
    for (int iteration = 0; is_good && iteration < (last_place ? 3 : 2); ++iteration) {
      if (has_level && iteration == 0) solve<true>(s, value + OFFSET, z, ratios, lane);
      if (has_level && iteration > 0) solve<false>(s, value + OFFSET, z, ratios, lane);
      orthogonalise(s, z, lane, place, last_place);
    }
    if (is_good) orthogonalise(s, z, lane, place, last_place);  // once more, for what cancellation left
    is_good = is_good && has_level && finish(s, value, z) <= LARGEST_RESIDUAL;
  }
  // Only the zero matrix has a scale as small as that of a negligible one.
  const double restored = scale * scale > 4 * NEGLIGIBLE ? scale * value * scale : 0 * scale;
  if (has_level) values[index * LEVELS + lane] = is_good ? restored : nan("");
}
