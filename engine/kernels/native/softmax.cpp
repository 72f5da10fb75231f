// The cross-entropy's passes over the logits, a row at a time while it is in the cache.
#include <cmath>

#include "tiles.h"

// Replaces each logit by its exponential, less the row's largest. `tops` gets that, and `totals` the row's sum.
extern "C" void exponentiate(Matrix logits, float* tops, float* totals, Size rows, Size columns, Size threads) {
  Size whole = columns / LANES * LANES;
#pragma omp parallel for num_threads(threads)
  for (Size i = 0; i < rows; i++) {
    float *row = &logits(i, 0), top = -1e30f;  // a rank's may all be padding
    Floats largest = Floats{} + top;
    for (Size j = 0; j < whole; j += LANES) largest = at(row + j) > largest ? at(row + j) : largest;
    for (int lane = 0; lane < LANES; lane++) top = std::max(top, largest[lane]);
    for (Size j = whole; j < columns; j++) top = std::max(top, row[j]);
    double total = 0;
    for (Size start = 0; start < whole; start += 64 * LANES) {  // short sums, which FP32 holds well
      Floats sum = {};
      for (Size j = start; j < std::min<Size>(whole, start + 64 * LANES); j += LANES)
        sum += at(row + j) = exp2_of((at(row + j) - top) * LOG2_E);
      for (int lane = 0; lane < LANES; lane++) total += sum[lane];
    }
    for (Size j = whole; j < columns; j++) total += row[j] = std::exp(row[j] - top);
    tops[i] = top, totals[i] = total;
  }
}
