// Eigenvalues and eigenvectors of general matrices: balancing, Hessenberg form, shifted QR and
// back-substitution.
//
// One team owns one matrix. Lane k owns column k while rows are combined, and row k while columns
// are, so no sum crosses lanes. The matrix and its Schur vectors are in shared memory as far as they
// fit, and else in `workspace`. A real matrix gets exactly real values and exact conjugate pairs.
//
// Matrices are row-major and finite, with entries below 2^500. Vectors come out in columns, of unit
// length. A matrix that does not converge gives NaN values.
//
// Macros: N; and, each 0 or 1, REAL, LEFT, RIGHT, MATRIX_IS_SHARED and BASIS_IS_SHARED.

#include "complex.cuh"
#include "team.cuh"

#if REAL
using Input = double;
#else
using Input = Complex;
#endif

constexpr bool VECTORS = LEFT || RIGHT;
constexpr int STRIDE = N | 1;  // odd, so that a column's entries fall in different banks
constexpr int MATRIX_ENTRIES = N * STRIDE, BASIS_ENTRIES = VECTORS ? N * N : 0;
constexpr int SHARED_ENTRIES = MATRIX_IS_SHARED * MATRIX_ENTRIES + BASIS_IS_SHARED * BASIS_ENTRIES;

// The unitary matrix [[conj(c), conj(s)], [-s, c]].
struct Rotation {
  Complex c, s;
};

struct Shared {
  Complex entries[SHARED_ENTRIES + 1];
  union {
    Complex reflector[N];
    Rotation rotations[N];
    double numbers[N];
  };
  int origin[N];  // the input's row that each row came from
  int power[N];   // of two, by which balancing multiplied each column
  int flag[N];
};

struct Work {
  Complex* matrix;
  Complex* basis;  // transposed, so that the lanes' rows lie side by side
  Shared& shared;
  int lane;
  __device__ Complex& h(int row, int column) const { return matrix[row * STRIDE + column]; }
  __device__ Complex& z(int row, int column) const { return basis[column * N + row]; }
};

struct Range {
  int first, last;
};

#include "eig_balance.cuh"
#include "eig_schur.cuh"
#include "eig_vectors.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK)
    eig(long long count, const Input* __restrict__ matrices, Complex* workspace, Complex* values,
        Complex* left, Complex* right) {
  const long long index = team_number();
  if (index >= count) return;
  Shared& shared = team_memory<Shared>();
  Complex* spare = workspace + index * (MATRIX_ENTRIES + BASIS_ENTRIES - SHARED_ENTRIES);
  const Work w{MATRIX_IS_SHARED ? shared.entries : spare + BASIS_ENTRIES,
               BASIS_IS_SHARED ? shared.entries + MATRIX_ENTRIES : spare, shared, team_lane()};

  balance(w, load_permuted(w, matrices + index * N * N));
  const double scale = normalise(w);
  reduce_to_hessenberg(w);
  const bool converged = reduce_to_triangle(w);
  if (w.lane < N) {
    values[index * N + w.lane] = (converged ? scale : nan("")) * w.h(w.lane, w.lane);
    if (RIGHT) write_eigenvector<false>(w, right + index * N * N);
  }
  team_sync();
  if (LEFT && w.lane < N) write_eigenvector<true>(w, left + index * N * N);
}
