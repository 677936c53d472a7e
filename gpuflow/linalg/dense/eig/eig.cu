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
// Macros: N; NEARLY_LARGEST; and, each 0 or 1, COMPLEX, LEFT, RIGHT, CONDITIONS and BALANCES. The
// condition numbers are those of the matrix after any balancing.

#include "eig_balance.cuh"
#include "eig_schur.cuh"
#include "eig_vectors.cuh"

extern "C" __device__ MemoryNeeds memory_needs = TEAM_NEEDS<Shared, sizeof(Complex) * SPARE_ENTRIES>;

extern "C" __global__ void __launch_bounds__(THREADS)
    eig(long long count, const Number* __restrict__ matrices, Complex* workspace, Complex* values,
        Complex* left, Complex* right, double* conditions) {
  const long long index = team_number();
  if (index >= count) return;
  Shared& shared = team_memory<Shared>();
  Complex* spare = workspace + index * SPARE_ENTRIES;
  const Work w{MATRIX_IS_SHARED ? shared.entries : spare + BASIS_ENTRIES,
               BASIS_IS_SHARED ? shared.entries + MATRIX_ENTRIES : spare, shared, team_lane()};

  const Range core = load_permuted(w, matrices + index * N * N);
  balance(w, BALANCES ? core : Range{0, -1});
  const double scale = normalise(w);
  if constexpr (REAL_IS_SHARED) reduce_real_copy(w);
  else reduce_to_hessenberg(w);
  const bool converged = reduce_to_triangle(w);
  if (w.lane < N) values[index * N + w.lane] = (converged ? scale : nan("")) * w.h(w.lane, w.lane);
  double condition = solve_side<false>(w, RIGHT, right + index * N * N);
  team_sync();
  condition *= solve_side<true>(w, LEFT, left + index * N * N);
  if (CONDITIONS && w.lane < N) conditions[index * N + w.lane] = condition;
}
