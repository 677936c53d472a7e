// The operations of gpuflow/expr/real.py that C lacks, for the statements in DRIVE_CODE.
//
// Macros, from Drives.cuda_macros: DRIVES, INPUTS, REAL_WITHIN, and DRIVE_CODE, which fills
// f[DRIVES] from t and input[INPUTS].

// Unlike fmin and fmax, these pass NaN on.
__device__ inline double minimum(double a, double b) { return a < b || a != a ? a : b; }
__device__ inline double maximum(double a, double b) { return a > b || a != a ? a : b; }
__device__ inline double angle(double y, double x) { return atan2(y + 0.0, x); }
__device__ inline double if_real(double re, double im) {
  return fabs(im) <= REAL_WITHIN * fabs(re) ? re : nan("");
}
