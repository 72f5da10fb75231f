// SwiGLU, RMSNorm and RoPE, each in one pass over memory. The rows of every matrix are contiguous.
#include <cmath>

#include "tiles.h"

namespace {

Floats sigmoid_of(Floats x) {
  Floats small = exp2_of((x < 0.f ? x : -x) * LOG2_E);
  return (x < 0.f ? small : Floats{} + 1.f) / (1.f + small);
}

}  // namespace

// A row of `both` is `width` gates and as many linear parts, in whole vectors. `weights` is null, or has one a row.
extern "C" void swiglu(Matrix out, Matrix both, float* weights, Size rows, Size width, Size threads) {
#pragma omp parallel for num_threads(threads)
  for (Size i = 0; i < rows; i++) {
    float *gates = &both(i, 0), *result = &out(i, 0), weight = weights ? weights[i] : 1;
    for (Size j = 0; j < width; j += LANES)
      at(result + j) = at(gates + j) * sigmoid_of(at(gates + j)) * at(gates + width + j) * weight;
  }
}

extern "C" void swiglu_backward(Matrix of_both, float* of_weights, Matrix of_out, Matrix both, float* weights,
                                Size rows, Size width, Size threads) {
#pragma omp parallel for num_threads(threads)
  for (Size i = 0; i < rows; i++) {
    float *gates = &both(i, 0), *of_gates = &of_both(i, 0), *slopes = &of_out(i, 0), weight = weights ? weights[i] : 1;
    Floats sum = {};
    for (Size j = 0; j < width; j += LANES) {
      Floats gate = at(gates + j), linear = at(gates + width + j), opening = sigmoid_of(gate);
      Floats slope = at(slopes + j) * opening;
      sum += slope * gate * linear;
      at(of_gates + j) = slope * weight * linear * (1.f + gate * (1.f - opening));
      at(of_gates + width + j) = slope * weight * gate;
    }
    of_weights[i] = sum_of(sum);
  }
}

// Rows are whole vectors. `scales` gets one over each row's root mean square.
extern "C" void rms_norm(Matrix out, float* scales, Matrix x, float* gain, float eps, Size rows, Size width,
                         Size threads) {
#pragma omp parallel for num_threads(threads)
  for (Size i = 0; i < rows; i++) {
    float *row = &x(i, 0), *result = &out(i, 0);
    Floats squares = {};
    for (Size j = 0; j < width; j += LANES) squares += at(row + j) * at(row + j);
    float scale = scales[i] = 1 / std::sqrt(sum_of(squares) / width + eps);
    for (Size j = 0; j < width; j += LANES) at(result + j) = at(row + j) * scale * at(gain + j);
  }
}

// `of_gain` is zeros, with a row for each `block` rows of x, so that the sum's order does not follow the threads.
extern "C" void rms_norm_backward(Matrix of_x, Matrix of_gain, Matrix of_out, Matrix x, float* scales, float* gain,
                                  Size block, Size rows, Size width, Size threads) {
#pragma omp parallel for num_threads(threads)
  for (Size first = 0; first < rows; first += block)
    for (Size i = first; i < std::min(rows, first + block); i++) {
      float *row = &x(i, 0), *slopes = &of_out(i, 0), *result = &of_x(i, 0), *sums = &of_gain(first / block, 0);
      float scale = scales[i];
      Floats products = {};
      for (Size j = 0; j < width; j += LANES) {
        Floats product = at(slopes + j) * at(row + j) * scale;
        at(sums + j) += product;
        products += product * at(gain + j);
      }
      float along = sum_of(products) * scale / width;
      for (Size j = 0; j < width; j += LANES)
        at(result + j) = (at(slopes + j) * at(gain + j) - at(row + j) * along) * scale;
    }
}

// Each half of a head, of whole vectors, is times `same`, plus the other half times `other`. Both have a row a position.
extern "C" void rope(Heads out, Heads x, Matrix same, Matrix other, Size batch, Size heads, Size positions, Size half,
                     Size threads) {
#pragma omp parallel for num_threads(threads)
  for (Size p = 0; p < positions; p++)
    for (Size b = 0; b < batch; b++)
      for (Size h = 0; h < heads; h++) {
        float *row = &x.of(b, h)(p, 0), *result = &out.of(b, h)(p, 0), *cos = &same(p, 0), *sin = &other(p, 0);
        for (Size j = 0; j < half; j += LANES) {
          Floats first = at(row + j), second = at(row + half + j);
          at(result + j) = first * at(cos + j) + second * at(sin + j);
          at(result + half + j) = second * at(cos + half + j) + first * at(sin + half + j);
        }
      }
}
