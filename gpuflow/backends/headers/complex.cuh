// Complex numbers in double precision. Each function has a twin for real ones, so that a kernel can
// be written once for both.
//
// Macros: COMPLEX, which makes Number complex if it is 1.

[[maybe_unused]] constexpr double EPSILON = 2.220446049250313e-16;
// In a matrix whose largest entry is about 1, anything smaller counts as 0. Its square is normal.
[[maybe_unused]] constexpr double NEGLIGIBLE = 1e-140;

struct alignas(16) Complex {
  double re, im;
  Complex() = default;
  __device__ Complex(double real, double imaginary = 0) : re(real), im(imaginary) {}
};

#if COMPLEX
using Number = Complex;

// Only for reading and writing.
struct alignas(8) Single {
  float re, im;
  __device__ Single(Complex z) : re(z.re), im(z.im) {}
  __device__ operator Complex() const { return {re, im}; }
};
#else
using Number = double;
using Single = float;
#endif

__device__ inline Complex operator-(Complex a) { return {-a.re, -a.im}; }
__device__ inline Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
__device__ inline Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
__device__ inline Complex operator*(double a, Complex b) { return {a * b.re, a * b.im}; }
__device__ inline Complex operator/(Complex a, double b) { return {a.re / b, a.im / b}; }
__device__ inline Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// sum + a b, in four fused multiply-adds.
__device__ inline Complex plus_product(Complex sum, Complex a, Complex b) {
  return {sum.re + a.re * b.re - a.im * b.im, sum.im + a.re * b.im + a.im * b.re};
}
__device__ inline Complex plus_product(Complex sum, double a, Complex b) { return sum + a * b; }
__device__ inline double plus_product(double sum, double a, double b) { return sum + a * b; }

__device__ inline Complex conjugate(Complex z) { return {z.re, -z.im}; }
__device__ inline double conjugate(double x) { return x; }

__device__ inline double real_part(Complex z) { return z.re; }
__device__ inline double real_part(double x) { return x; }

__device__ inline double squared_modulus(Complex z) { return z.re * z.re + z.im * z.im; }
__device__ inline double squared_modulus(double x) { return x * x; }

__device__ inline double modulus(Complex z) { return hypot(z.re, z.im); }
__device__ inline double modulus(double x) { return fabs(x); }

// Within a factor of sqrt(2) of the modulus, and it cannot underflow.
__device__ inline double rough_modulus(Complex z) { return fabs(z.re) + fabs(z.im); }
__device__ inline double rough_modulus(double x) { return fabs(x); }

// z / |z|, and 1 for a negligible z.
template <class T>
__device__ inline T direction(T z) {
  return rough_modulus(z) > 1e-10 * NEGLIGIBLE ? rsqrt(squared_modulus(z)) * z : T(1);
}

__device__ inline Complex reciprocal(Complex z) { return 1 / squared_modulus(z) * conjugate(z); }
__device__ inline double reciprocal(double x) { return 1 / x; }

// One of the two roots. That of a real number is exactly real or exactly imaginary.
__device__ inline Complex square_root(Complex z) {
  const double larger = sqrt((modulus(z) + fabs(z.re)) / 2);
  const double smaller = larger > 0 ? z.im / (2 * larger) : 0;
  return z.re >= 0 ? Complex(larger, smaller) : Complex(smaller, larger);
}
