// A tridiagonal matrix's eigenvalues by bisection, or their square roots in single precision.

#include "householder.cuh"
#include "team.cuh"

// Keeps the sequence below from vanishing for good where the matrix falls into blocks.
constexpr double LEAST_COUPLING = 1e-60;
constexpr int RESCALE_EVERY = 8;

// Scales the matrix so that its eigenvalues are within 1 of 0. Returns the square root of the factor that
// restores them, which is NaN if the matrix is not finite.
__device__ inline double normalise(Link* links) {
  double diagonal = NEGLIGIBLE, coupling = 0, total = 0;
  for (int k = 0; k < N; ++k) {
    const Link link = links[k];
    diagonal = fmax(diagonal, fabs(link.diagonal)), coupling = fmax(coupling, link.coupling);
    total += link.diagonal + link.coupling;
  }
  const int power = isfinite(total) ? ilogb(sqrt(diagonal + 2 * sqrt(coupling))) + 1 : 0;
  const double factor = ldexp(1.0, -2 * power);
  team_sync();
  for (int k = team_lane(); k < N; k += TEAM)
    links[k] = {factor * links[k].diagonal, fmax(factor * links[k].coupling * factor, LEAST_COUPLING)};
  team_sync();
  return isfinite(total) ? ldexp(1.0, power) : nan("");
}

// The sign changes among the leading minors of T - x. No division is needed if they are rescaled.
__device__ inline int eigenvalues_below(const Link* links, double x) {
  constexpr int EXPONENT = 0x7ff00000, TWICE_BIAS = 0x7fe00000;
  double before = 0, minor = 1;
  int changes = 0;
  for (int first = 0; first < N; first += RESCALE_EVERY) {
#pragma unroll
    for (int k = first; k < first + RESCALE_EVERY; ++k) {
      if (N % RESCALE_EVERY && k >= N) break;
      const Link link = links[k];
      const double next = (link.diagonal - x) * minor - link.coupling * before;
      changes += unsigned(__double2hiint(next) ^ __double2hiint(minor)) >> 31;
      before = minor, minor = next;
    }
    const int exponent = max(__double2hiint(minor) & EXPONENT, __double2hiint(before) & EXPONENT);
    const double factor = __longlong_as_double((long long)(TWICE_BIAS - exponent) << 32);
    before *= factor, minor *= factor;
  }
  return changes;
}

// The eigenvalue that has `rank` smaller ones, to an eighth of a rounding of 1.
__device__ inline double eigenvalue(const Link* links, int rank) {
  double found = -1;
  for (double step = 1; step > EPSILON / 16; step /= 2)
    if (eigenvalues_below(links, found + step) <= rank) found += step;
  return found;
}

// The square root of the eigenvalue that has `rank` larger ones. It is found bit by bit: five bits of
// the exponent, and then one more of the fraction than a float has. Below 2^-32 it is 0.
__device__ inline double singular_value(const Link* links, int rank) {
  constexpr long long LEAST = (1023LL - 32) << 52, FIRST_BIT = 1LL << 56, LAST_BIT = 1LL << 28;
  long long found = LEAST;
  for (long long bit = FIRST_BIT; bit >= LAST_BIT; bit /= 2) {
    const double trial = __longlong_as_double(found + bit);
    if (eigenvalues_below(links, trial * trial) < N - rank) found += bit;
  }
  return found == LEAST ? 0 : __longlong_as_double(found + LAST_BIT / 2);
}
