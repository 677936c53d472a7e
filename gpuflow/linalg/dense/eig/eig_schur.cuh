// Unitary similarity transformations to Hessenberg and then triangular form, gathered in z.

#include "eig_work.cuh"

constexpr int EXCEPTIONAL_EVERY = 10;  // steps without a new eigenvalue
constexpr int PATIENCE = 25;           // after so many, negligible means against the whole matrix
constexpr int MOST_STEPS = 30 * (N > 10 ? N : 10);

// line -= weight (u^H line) u on the entries from `first` on; for a row, with u conjugated.
template <bool IS_ROW, class Entry>
__device__ inline void reflect(Entry* line, int stride, const Entry* u, int first, double weight) {
  const auto along = [&](int k) { return IS_ROW ? conjugate(u[k]) : u[k]; };
  Entry sum = 0;
  for (int k = first; k < N; ++k) sum = plus_product(sum, conjugate(along(k)), line[k * stride]);
  sum = -weight * sum;
  for (int k = first; k < N; ++k) line[k * stride] = plus_product(line[k * stride], along(k), sum);
}

template <class Entry>
__device__ inline void reduce_to_hessenberg(const WorkOn<Entry>& w) {
  const int lane = w.lane;
  Entry* u = reinterpret_cast<Entry*>(w.shared.reflector);
  for (int k = 0; VECTORS && k < N && lane < N; ++k) w.z(lane, k) = double(k == lane);
  for (int k = 1; k < N - 1; ++k) {
    if (k <= lane && lane < N) u[lane] = w.h(lane, k - 1);
    if (k < lane && lane < N) w.h(lane, k - 1) = 0;
    team_sync();
    const Entry head = u[k];
    double tail = 0;
    for (int i = k + 1; i < N; ++i) tail += squared_modulus(u[i]);
    team_sync();
    if (tail <= NEGLIGIBLE * NEGLIGIBLE) continue;
    const Entry image = -sqrt(squared_modulus(head) + tail) * direction(head);
    const double weight = 2 / (squared_modulus(head - image) + tail);
    if (lane == k) {
      u[k] = head - image;
      w.h(k, k - 1) = image;
    }
    team_sync();
    if (k <= lane && lane < N) reflect<false>(&w.h(0, lane), STRIDE, u, k, weight);
    team_sync();
    if (lane < N) reflect<true>(&w.h(lane, 0), 1, u, k, weight);
    if constexpr (VECTORS)
      if (lane < N) reflect<true>(&w.z(lane, 0), N, u, k, weight);
    team_sync();
  }
}

// The rotation that takes (x, y) to (length, 0). y is not negligible.
__device__ inline ComplexRotation rotation_of(Complex x, Complex y) {
  const double inverse = rsqrt(squared_modulus(x) + squared_modulus(y));
  return {inverse * x, inverse * y};
}

__device__ inline void rotate_columns(const Work& w, Range block) {
  // Left of the subdiagonal there are only zeros. A warp starts together, at its first row's.
  const Range nonzero{max(block.first, w.lane / 32 * 32 - 1), block.last};
  if (w.lane <= block.last) rotate_row<1>(&w.h(w.lane, 0), w.shared.rotations, nonzero);
  if (w.lane < N && VECTORS) rotate_row<N>(&w.z(w.lane, 0), w.shared.rotations, block);
}

// The eigenvalues of the 2 x 2 block that ends at `last`, and the eigenvector (lead, c) of `far`.
struct Pair {
  Complex near, far, lead;  // near is the one closer to the last diagonal entry
};

template <class Entry>
__device__ inline Pair pair_at(const WorkOn<Entry>& w, int last) {
  const Complex b = w.h(last - 1, last), c = w.h(last, last - 1), d = w.h(last, last);
  const Complex half = 0.5 * (Complex(w.h(last - 1, last - 1)) - d), coupling = b * c;
  const Complex root = square_root(plus_product(coupling, half, half));
  const Complex lead = (conjugate(half) * root).re >= 0 ? half + root : half - root;
  const Complex far = d + lead;
  if (!COMPLEX && far.im != 0) return {conjugate(far), far, lead};
  return {rough_modulus(lead) > NEGLIGIBLE ? d - coupling * reciprocal(lead) : d, far, lead};
}

// Makes a 2 x 2 block triangular with one rotation.
__device__ inline void split_pair(const Work& w, Range block) {
  const int first = block.first, last = block.last;
  const Pair pair = pair_at(w, last);
  const ComplexRotation g = rotation_of(pair.lead, w.h(last, first));
  team_sync();
  if (w.lane == first) w.shared.rotations[first] = g;
  if (first <= w.lane && w.lane < N) rotate(w.h(first, w.lane), w.h(last, w.lane), g);
  team_sync();
  rotate_columns(w, block);
  if (w.lane == first) w.h(first, first) = pair.far;
  if (w.lane == last) w.h(last, first) = 0, w.h(last, last) = pair.near;
}

// Factors H - shift as QR, and replaces H by RQ + shift.
__device__ inline void single_shift_step(const Work& w, Range block, Complex shift) {
  const int lane = w.lane;
  const auto shifted = [&](int row) -> Complex {
    if (lane >= N || lane < row - 1 || lane < block.first || row > block.last) return 0;
    return row == lane ? w.h(row, lane) - shift : w.h(row, lane);
  };
  Complex carried = shifted(block.first), below = shifted(block.first + 1);
  for (int k = block.first; k < block.last; ++k) {
    const Complex next = shifted(k + 2);
    if (lane == k) w.shared.rotations[k] = rotation_of(carried, below);
    team_sync();
    if (k <= lane && lane < N) {
      rotate(carried, below, w.shared.rotations[k]);
      w.h(k, lane) = carried;
      if (lane == k) w.h(k + 1, k) = 0;
    }
    carried = below;
    below = next;
  }
  if (block.last <= lane && lane < N) w.h(block.last, lane) = carried;
  team_sync();
  rotate_columns(w, block);
  if (block.first <= lane && lane <= block.last) w.h(lane, lane) = w.h(lane, lane) + shift;
}

// I - weight u u^T with u = (1, y, z), which takes a vector to (image, 0, 0).
struct SmallReflector {
  double y, z, weight, image;

  __device__ SmallReflector(double a, double b, double c) : y(0), z(0), weight(0), image(a) {
    const double size = fabs(a) + fabs(b) + fabs(c);
    if (fabs(b) + fabs(c) <= 1e-300) return;
    const double factor = 1 / size;
    a *= factor, b *= factor, c *= factor;
    const double length = copysign(sqrt(a * a + b * b + c * c), a), inverse = 1 / (a + length);
    y = b * inverse, z = c * inverse, weight = (a + length) / length, image = -length * size;
  }

  template <class Entry>
  __device__ void apply(Entry* line, int stride, bool has_third) const {
    const Entry a = line[0], b = line[stride], c = has_third ? line[2 * stride] : 0;
    const Entry sum = weight * (a + y * b + z * c);
    line[0] = a - sum;
    line[stride] = b - y * sum;
    if (has_third) line[2 * stride] = c - z * sum;
  }
};

// Francis's step with a shift and its conjugate, which keeps the block real.
template <class Entry>
__device__ inline void double_shift_step(const WorkOn<Entry>& w, Range block, Complex shift) {
  const int first = block.first, last = block.last;
  const int lane = w.lane;
  const auto at = [&](int row, int column) { return row <= last ? real_part(w.h(row, column)) : 0; };
  const double offset = at(first, first) - shift.re, link = at(first + 1, first);
  const double factor = 1 / (fabs(offset) + fabs(shift.im) + fabs(link));
  SmallReflector r(factor * offset * offset + factor * shift.im * shift.im +
                       factor * link * at(first, first + 1),
                   factor * link * (offset + (at(first + 1, first + 1) - shift.re)),
                   factor * link * at(first + 2, first + 1));
  team_sync();
  for (int k = first; k < last; ++k) {
    const bool has_third = k + 2 <= last;
    if (k > first) r = SmallReflector(at(k, k - 1), at(k + 1, k - 1), at(k + 2, k - 1));
    if (k <= lane && lane < N) r.apply(&w.h(k, lane), STRIDE, has_third);
    team_sync();
    if (k > first && k <= lane && lane <= min(k + 2, last)) w.h(lane, k - 1) = lane == k ? r.image : 0;
    if (lane <= min(k + 3, last)) r.apply(&w.h(lane, k), 1, has_third);
    if (lane < N && VECTORS) r.apply(&w.z(lane, k), N, has_third);
    team_sync();
  }
}

// Sets negligible subdiagonal entries to exactly zero, and returns the last block of rows up to
// `last` that is not triangular yet. It is a single row when all are.
template <class Entry>
__device__ inline Range unfinished_block(const WorkOn<Entry>& w, int last, double floor) {
  const int lane = w.lane;
  if (0 < lane && lane <= last) {
    const double beside = rough_modulus(w.h(lane - 1, lane - 1)) + rough_modulus(w.h(lane, lane));
    const bool linked = rough_modulus(w.h(lane, lane - 1)) > fmax(EPSILON / 2 * beside, floor);
    if (!linked) w.h(lane, lane - 1) = 0;
    w.shared.flag[lane] = linked;
  }
  team_sync();
  while (last > 0 && !w.shared.flag[last]) --last;
  int first = last;
  while (first > 0 && w.shared.flag[first]) --first;
  return {first, last};
}

// Wilkinson's shift. Now and then an arbitrary one, from either end, breaks a cycle.
template <class Entry>
__device__ inline Complex shift_for(const WorkOn<Entry>& w, Range block, int steps) {
  if (steps % EXCEPTIONAL_EVERY) return pair_at(w, block.last).near;
  const int row = steps / EXCEPTIONAL_EVERY % 2 ? block.last : block.first + 1;
  return w.h(row, row) + rough_modulus(w.h(row, row - 1)) * Complex(0.75, 0.66);
}

// Returns whether it converged. With real entries, blocks of 2 x 2 are left on the diagonal.
template <class Entry>
__device__ inline bool reduce_to_triangle(const WorkOn<Entry>& w) {
  for (int last = N - 1, steps = 1; steps <= MOST_STEPS; ++steps) {
    const Range block = unfinished_block(w, last, steps > PATIENCE ? EPSILON : NEGLIGIBLE);
    if (block.last == 0) return true;
    if (block.last < last) last = block.last, steps = 1;
    if (block.last - block.first == 1) {
      if constexpr (sizeof(Entry) == sizeof(Complex)) split_pair(w, block);
      else last = max(block.first - 1, 0), steps = 0;
    } else {
      const Complex shift = shift_for(w, block, steps);
      team_sync();
      if constexpr (!COMPLEX) double_shift_step(w, block, shift);
      else single_shift_step(w, block, shift);
    }
    team_sync();
  }
  return false;
}

// Both reductions, on a real copy in shared memory. Only the conjugate pairs are then left to split.
template <class Real = double>  // as a template, it is compiled only where it is used
__device__ inline void reduce_real_copy(const Work& w) {
  const WorkOn<Real> copy{reinterpret_cast<Real*>(w.shared.entries), w.basis, w.shared, w.lane};
  for (int row = 0; row < N && w.lane < N; ++row) copy.h(row, w.lane) = w.h(row, w.lane).re;
  team_sync();
  reduce_to_hessenberg(copy);
  reduce_to_triangle(copy);
  team_sync();
  for (int row = 0; row < N && w.lane < N; ++row) w.h(row, w.lane) = copy.h(row, w.lane);
  team_sync();
}
