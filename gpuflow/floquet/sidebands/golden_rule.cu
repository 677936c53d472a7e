// The sums over sidebands k of S(gap + k omega) |X_k|^2, from a matrix element at evenly spaced times.
//
// One thread owns one pair of levels at one point, and TILE pairs of harmonics +k and -k. It makes
// the samples periodic and transforms them as it reads them, so no harmonic is ever stored. The
// samples j and times - j share a cosine and a sine, as do +k and -k, which saves three quarters of
// the work. The tiles of a point run side by side, so that they share its samples in the cache.
//
// Macros: TILE; COMPLEX, which is 0 for the samples of Mirrored in even.py; and those of drives.cuh,
// whose one drive is S, with the frequency as t.

#include "complex.cuh"
#include "drives.cuh"

struct Arguments {
  ARGUMENTS
};

__device__ inline double spectrum(double t, [[maybe_unused]] const double* input) {
  double f[DRIVES];
  DRIVE_CODE
  return f[0];
}

__device__ inline Complex turned_by(double angle) {
  Complex turn;
  sincos(angle, &turn.im, &turn.re);
  return turn;
}

// With y = P(t_j) and z = P(T - t_j), or 0 if that is no other sample: y + z, and -i (y - z).
struct Folded {
  Number even, odd;
};

// `rising` and `falling` make the samples at t_j and at T - t_j periodic.
__device__ inline Folded folded(const Number* samples, int j, int times, int stride, Complex rising,
                                [[maybe_unused]] Complex falling) {
  const bool is_alone = j == 0 || 2 * j == times;
#if COMPLEX
  const Complex early = rising * samples[j * stride];
  const Complex late = is_alone ? Complex{} : falling * samples[(times - j) * stride];
  return {early + late, Complex(early.im - late.im, late.re - early.re)};
#else
  const Complex early = rising * Complex(samples[2 * j * stride], samples[(2 * j + 1) * stride]);
  return {is_alone ? early.re : 2 * early.re, 2 * early.im};
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) golden_rule(long long count, Arguments all) {
  const long long index = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (index >= count) return;
  const int pairs = all.size * all.size, pair = index % pairs, tile = index / pairs % all.tiles;
  const int a = pair / all.size, b = pair % all.size, half = all.times / 2;
  const long long point = index / pairs / all.tiles;
  const int stored = COMPLEX ? all.times : all.times + 2;
  const Number* samples = all.elements + (point * all.size + a) * stored * all.size + b;
  const double gap = all.phases[point * all.size + a] - all.phases[point * all.size + b];

  Number with_cosine[TILE] = {}, with_sine[TILE] = {};
  const Complex step = turned_by(-gap / all.times);
  Complex rising(1, 0), falling = turned_by(-gap);
#pragma unroll 5
  for (int j = 0; j <= half; ++j) {
    const Folded sample = folded(samples, j, all.times, all.size, rising, falling);
    const Complex* twiddles = all.twiddles + (j * all.tiles + tile) * TILE;
#pragma unroll
    for (int k = 0; k < TILE; ++k) {
      const Complex twiddle = twiddles[k];
      with_cosine[k] = plus_product(with_cosine[k], twiddle.re, sample.even);
      with_sine[k] = plus_product(with_sine[k], twiddle.im, sample.odd);
    }
    rising = rising * step, falling = falling * conjugate(step);
  }

  const double omega = all.omegas[point], noise = all.noises[point];
  double value = 0, linear = 0, total_weight = 0, at_edge = 0;
#pragma unroll
  for (int side = 0; side < 2 * TILE; ++side) {
    const int k = tile * TILE + side / 2;
    const Number harmonic = with_cosine[side / 2] + (side % 2 ? -1.0 : 1.0) * with_sine[side / 2];
    const double power = a == b ? 0 : squared_modulus(harmonic);
    const double size = COMPLEX ? sqrt(power) : (a != b) * modulus(harmonic);
    if (k >= all.edge && k <= half) at_edge = maximum(at_edge, power);
    if (k >= half || (k == 0 && side % 2)) continue;
    const double frequency = gap * (omega / 6.283185307179586) + omega * (side % 2 ? -k : k);
    double weight = spectrum(frequency, all.inputs + point * INPUTS);
    if (!(weight >= 0 && isfinite(weight))) weight = power > noise * noise ? nan("") : 0;
    value += weight * power, linear += weight * size, total_weight += weight;
  }
  double* sums = all.sums + tile * (count / all.tiles) + point * pairs + pair;
  sums[0] = value, sums[count] = linear, sums[2 * count] = total_weight, sums[3 * count] = at_edge;
}
