// Where a team of eig.cu keeps its matrix and Schur vectors.

#include "rotations.cuh"
#include "team.cuh"

using ComplexRotation = PlaneRotation<Complex>;

struct Scratch {
  union {
    Complex reflector[N];
    ComplexRotation rotations[N];
    double numbers[N];
  };
  int origin[N];  // the input's row that each row came from
  int power[N];   // of two, by which balancing multiplied each column
  int flag[N];
};

constexpr bool VECTORS = LEFT || RIGHT;
constexpr int STRIDE = N | 1;  // odd, so that a column's entries fall in different banks
constexpr int MATRIX_ENTRIES = N * STRIDE, BASIS_ENTRIES = VECTORS ? N * N : 0;
constexpr bool MATRIX_IS_SHARED = sizeof(Scratch) + sizeof(Complex) * (MATRIX_ENTRIES + 1) <= SHARED_LIMIT;
// A real matrix takes half the room, until its conjugate pairs are split. Schur vectors would keep
// a team waiting for the workspace anyway.
constexpr bool REAL_IS_SHARED = !COMPLEX && !VECTORS && !MATRIX_IS_SHARED &&
                                sizeof(Scratch) + sizeof(double) * (MATRIX_ENTRIES + 3) <= SHARED_LIMIT;
// Larger Schur vectors in shared memory would leave a multiprocessor too few teams.
constexpr bool BASIS_IS_SHARED = N <= 8;
constexpr int SHARED_ENTRIES = MATRIX_IS_SHARED * MATRIX_ENTRIES + BASIS_IS_SHARED * BASIS_ENTRIES;
constexpr int SPARE_ENTRIES = MATRIX_ENTRIES + BASIS_ENTRIES - SHARED_ENTRIES;

struct Shared : Scratch {
  Complex entries[SHARED_ENTRIES + REAL_IS_SHARED * MATRIX_ENTRIES / 2 + 1];
};

template <class Entry>
struct WorkOn {
  Entry* matrix;
  Complex* basis;  // transposed, so that the lanes' rows lie side by side
  Shared& shared;
  int lane;
  __device__ Entry& h(int row, int column) const { return matrix[row * STRIDE + column]; }
  __device__ Complex& z(int row, int column) const { return basis[column * N + row]; }
};
using Work = WorkOn<Complex>;
