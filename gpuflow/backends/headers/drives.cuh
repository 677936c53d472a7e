// The operations of gpuflow/expr/real.py that C lacks, for the statements in DRIVE_CODE.
//
// Macros, from Drives.cuda_macros: DRIVES, INPUTS, REAL_WITHIN, NUDGE, and DRIVE_CODE, which
// fills f[DRIVES] from t and input[INPUTS].

// Unlike fmin and fmax, these pass NaN on.
__device__ inline double minimum(double a, double b) { return a < b || a != a ? a : b; }
__device__ inline double maximum(double a, double b) { return a > b || a != a ? a : b; }
__device__ inline double angle(double y, double x) { return atan2(y + 0.0, x); }
__device__ inline double if_real(double re, double im) {
  return fabs(im) <= REAL_WITHIN * fabs(re) ? re : nan("");
}
__device__ inline double less(double a, double b) { return a != a || b != b ? nan("") : a < b; }
__device__ inline double less_equal(double a, double b) { return a != a || b != b ? nan("") : a <= b; }
__device__ inline double equal(double a, double b) { return a != a || b != b ? nan("") : a == b; }
__device__ inline double where(double condition, double a, double b) { return condition == 0 ? b : condition * a; }

__device__ inline double ohmic(double frequency, double temperature) {
  const double ratio = frequency * (1 / fabs(temperature));  // a loop then divides only once
  if (temperature < 0) return nan("");
  return frequency == 0 || ratio == 0 ? temperature : frequency / -expm1(-ratio);
}

// See Waveforms.at in gpuflow/expr/waveforms.py.
template <int Cells, int Terms>
__device__ inline double piecewise(const double* piece, double x) {
  const double position = x * Cells, cell = floor(position + NUDGE * fabs(position));
  if (!(fabs(cell) < 1e18)) return nan("");
  piece += ((long long)cell % Cells + Cells) % Cells * Terms;
  double value = 0;
#pragma unroll
  for (int power = Terms - 1; power >= 0; --power) value = value * (position - cell) + piece[power];
  return value;
}

// `table` has the bits of the address of the pieces of all the rows.
template <int Cells, int Terms>
__device__ inline double waveform(double table, double x, double row) {
  if (!(row >= 0)) return nan("");
  const double* pieces;
  memcpy(&pieces, &table, sizeof pieces);
  return piecewise<Cells, Terms>(pieces + (long long)row * Cells * Terms, x);
}
