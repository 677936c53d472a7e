// For each N x N matrix of weights, the one-to-one match of rows to columns with the largest total.
//
// One thread owns one matrix. Each row first takes its favourite column if that is free. Each row
// that is left then finds its cheapest path of exchanges, as in Jonker and Volgenant's method, where
// an entry's cost is row_price + column_price - weight, which is never negative.
//
// Macros: N.

constexpr int NONE = -1;

__device__ inline double weight_at(const double* weights, int row, int column) {
  const double weight = weights[row * N + column];
  return isfinite(weight) ? weight : 0.0;
}

extern "C" __global__ void assignment(long long count, const double* __restrict__ all_weights,
                                      long long* __restrict__ all_matches) {
  const long long index = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (index >= count) return;
  const double* weights = all_weights + index * N * N;
  double row_price[N], column_price[N], distance[N];
  int column_of[N], row_of[N], reached_from[N];
  bool is_settled[N];

  for (int column = 0; column < N; ++column) row_of[column] = NONE, column_price[column] = 0;
  for (int row = 0; row < N; ++row) {
    int best = 0;
    for (int column = 1; column < N; ++column)
      if (weight_at(weights, row, column) > weight_at(weights, row, best)) best = column;
    row_price[row] = weight_at(weights, row, best);
    column_of[row] = row_of[best] == NONE ? best : NONE;
    if (row_of[best] == NONE) row_of[best] = row;
  }

  for (int first = 0; first < N; ++first) {
    if (column_of[first] != NONE) continue;
    for (int column = 0; column < N; ++column) is_settled[column] = false;
    int last = NONE;
    double length = 0;
    for (int row = first; row != NONE; row = row_of[last]) {
      last = NONE;
      for (int column = 0; column < N; ++column) {
        if (is_settled[column]) continue;
        const double via = length + row_price[row] + column_price[column] - weight_at(weights, row, column);
        if (row == first || via < distance[column]) distance[column] = via, reached_from[column] = row;
        if (last == NONE || distance[column] < distance[last]) last = column;
      }
      length = distance[last], is_settled[last] = true;
    }
    row_price[first] -= length;
    for (int column = 0; column < N; ++column) {
      if (!is_settled[column] || column == last) continue;
      column_price[column] += length - distance[column];
      row_price[row_of[column]] -= length - distance[column];
    }
    while (last != NONE) {
      const int row = reached_from[last], given_up = column_of[row];
      column_of[row] = last, row_of[last] = row, last = given_up;
    }
  }
  for (int row = 0; row < N; ++row) all_matches[index * N + row] = column_of[row];
}
