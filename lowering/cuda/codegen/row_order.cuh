// Each thread follows one place back through LAPACK's swaps, to the row that ends up there.
__global__ void row_order(const int* pivots, i64* order, i64 places, i64 rows, i64 swaps) {
  const i64 place = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (place >= places) return;
  const int* own = pivots + place / rows * swaps;
  int row = place % rows;
  for (int first = swaps - 1; first >= 0; --first) {
    const int second = own[first];
    if (second >= 0 && second < rows) row = row == first ? second : row == second ? first : row;
  }
  order[place] = row;
}
