// Householder steps that bring a Hermitian matrix G to tridiagonal form.
//
// Where the reflectors are kept, row k of an N x N array has reflector k after its diagonal. The diagonal
// holds the phases that make the tridiagonal matrix real.
//
// Macros: N, its size; COMPLEX, 0 or 1.

#include "complex.cuh"

// A row of the tridiagonal matrix.
struct alignas(16) Link {
  double diagonal, coupling;  // the latter is the squared modulus of the entry before the diagonal
};

// I - v v^H takes a column with this head and squared length to a multiple of the first unit vector.
struct Reflector {
  Number shift;
  double scale;

  __device__ Reflector(Number head, double squared_length) : shift(0), scale(0) {
    if (!(squared_length > NEGLIGIBLE * NEGLIGIBLE)) return;
    shift = sqrt(squared_length) * direction(head);
    scale = rsqrt(squared_length + real_part(conjugate(shift) * head));
  }

  __device__ Number v(Number entry, bool is_head) const {
    return scale * (is_head ? entry + shift : entry);
  }
};

// From that of the row before, and the shift of the reflector between them.
__device__ inline Number next_phase(Number phase, Number shift) {
  const Number next = phase * direction(-shift);
  return COMPLEX ? direction(next) : copysign(1.0, real_part(next));
}

// One index's entries of the vectors in G - v w^H - w v^H, which is G reflected from both sides.
struct alignas(16) Update {
  Number v, w;
};

__device__ inline Number updated(Number entry, Update row, Update column) {
  return plus_product(plus_product(entry, -row.v, conjugate(column.w)), -row.w, conjugate(column.v));
}
