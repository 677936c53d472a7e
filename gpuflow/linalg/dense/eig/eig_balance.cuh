// Exact similarity transformations that make a matrix easier: a permutation and powers of two.

#include "eig_work.cuh"

constexpr int MOST_BALANCING_ROUNDS = 200;
constexpr int LARGEST_POWER = 240;  // the squares of a vector's entries then stay in range

enum Place { UNDECIDED, TOP, BOTTOM };

// An index whose row or column is zero off the diagonal holds an eigenvalue as it stands. Moves such
// indices to the ends, and returns the range of the others.
__device__ inline Range load_permuted(const Work& w, const Number* a) {
  const int lane = w.lane;
  const auto links = [&](int from, int to) {
    return int(from != to && rough_modulus(a[from * N + to]) > 0);
  };
  bool placed = lane >= N;
  int in_row = 0, in_column = 0;
  for (int k = 0; k < N && !placed; ++k) {
    in_row += links(lane, k);
    in_column += links(k, lane);
  }
  Range core{0, N - 1};
  for (bool moved = true; moved;) {
    if (lane < N) w.shared.flag[lane] = placed ? UNDECIDED : !in_row ? BOTTOM : !in_column ? TOP : 0;
    team_sync();
    moved = false;
    for (int k = N - 1; k >= 0; --k) {
      if (w.shared.flag[k] == UNDECIDED) continue;
      moved = true;
      const int position = w.shared.flag[k] == TOP ? core.first++ : core.last--;
      if (k == lane) {
        w.shared.origin[position] = lane;
        placed = true;
      } else if (!placed) {
        in_row -= links(lane, k);
        in_column -= links(k, lane);
      }
    }
    team_sync();
  }
  if (lane < N) w.shared.flag[lane] = !placed;
  team_sync();
  if (!placed) {
    int position = core.first;
    for (int k = 0; k < lane; ++k) position += w.shared.flag[k];
    w.shared.origin[position] = lane;
  }
  team_sync();
  for (int k = 0; k < N && lane < N; ++k)
    w.h(k, lane) = a[w.shared.origin[k] * N + w.shared.origin[lane]];
  team_sync();
  return core;
}

// Brings each row's norm near its column's. All indices move at once, each half as far as it would
// alone, which cannot raise the matrix's norm. Counting the diagonal keeps a nearly triangular matrix
// from being scaled so far that its eigenvectors suffer.
__device__ inline void balance(const Work& w, Range core) {
  const int lane = w.lane;
  int power = 0;
  for (int round = 0; round < MOST_BALANCING_ROUNDS; ++round) {
    int step = 0;
    if (core.first <= lane && lane <= core.last) {
      double row = 0, column = 0;
      for (int k = 0; k < N; ++k) {
        row += rough_modulus(w.h(lane, k));
        column += rough_modulus(w.h(k, lane));
      }
      if (row > 0 && column > 0 && (row > 4 * column || column > 4 * row))
        step = int(rint((log2(row) - log2(column)) / 4));
      step = max(-LARGEST_POWER, min(LARGEST_POWER, power + step)) - power;
      power += step;
    }
    if (lane < N) w.shared.flag[lane] = step;
    if (team_largest(abs(step), w.shared.numbers) == 0) break;
    for (int k = 0; k < N && lane < N; ++k)
      w.h(k, lane) = ldexp(1.0, step - w.shared.flag[k]) * w.h(k, lane);
    team_sync();
  }
  if (lane < N) w.shared.power[lane] = power;
}

// Divides by the power of two that makes the largest entry about 1, and returns it.
__device__ inline double normalise(const Work& w) {
  double largest = 1e-300;
  for (int k = 0; k < N && w.lane < N; ++k) largest = fmax(largest, rough_modulus(w.h(k, w.lane)));
  const double scale = ldexp(1.0, ilogb(team_largest(largest, w.shared.numbers)));
  const double factor = 1 / scale;
  for (int k = 0; k < N && w.lane < N; ++k) w.h(k, w.lane) = factor * w.h(k, w.lane);
  team_sync();
  return scale;
}
