// Vectors, and small FP32 matrix products in registers, for whatever vector width the compiler targets.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

using Size = int64_t;

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_VECTORS = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, TILE_VECTORS = 4;
#else
constexpr int LANES = 4, TILE_VECTORS = 2;
#endif
constexpr int TILE_ROWS = 6;  // so that the sums fill three quarters of the registers

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

inline Floats& at(float* place) { return *reinterpret_cast<Floats*>(place); }
inline Floats at(const float* place) { return *reinterpret_cast<const Floats*>(place); }

inline float sum_of(Floats x) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += x[lane];
  return sum;
}

constexpr float LOG2_E = 1.44269504f;

// 2^x for x <= 0, by Taylor's series around the nearest whole number. It is 0 where that would be subnormal.
inline Floats exp2_of(Floats x) {
  constexpr float ROUNDING = 12582912.f;  // 1.5 * 2^23: adding it leaves the whole part in the lowest bits
  Floats shifted = x + ROUNDING, t = (x - (shifted - ROUNDING)) * 0.693147181f, sum = t * (1.f / 5040) + 1.f / 720;
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) sum = sum * t + term;
  Floats power = (Floats)(((Ints)shifted + 127) << 23);
  return x < -100.f ? Floats{} : sum * power;
}

struct Matrix {
  float* data;
  Size down, across;  // the strides of a row and of a column

  float& operator()(Size row, Size column) const { return data[row * down + column * across]; }
  Matrix from(Size row, Size column = 0) const { return {data + row * down + column * across, down, across}; }
  Matrix T() const { return {data, across, down}; }
};

struct Heads {  // a tensor of [batch, heads, sequence, head size], contiguous in the last
  float* data;
  Size batch, head, position;

  Matrix of(Size b, Size h) const { return {data + b * batch + h * head, position, 1}; }
};

// A thread's own zeroed matrix, which starts on a cache line.
struct Scratch : Matrix {
  std::vector<float> memory;

  Scratch(Size rows, Size columns) : Matrix{nullptr, columns, 1}, memory(rows * columns + 16) {
    data = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64 / sizeof(float);
  }
};

template <int ROWS, int VECTORS>
inline void tile(Matrix c, Matrix a, Matrix b, Size depth, bool add) {
  Floats sums[ROWS][VECTORS] = {};
  for (int i = 0; i < ROWS; i++)
    for (int j = 0; j < VECTORS; j++) __builtin_prefetch(c.data + i * c.down + j * LANES, 1);
  for (Size k = 0; k < depth; k++) {
    Floats row[VECTORS];
    for (int j = 0; j < VECTORS; j++) row[j] = at(b.data + k * b.down + j * LANES);
    for (int i = 0; i < ROWS; i++)
      for (int j = 0; j < VECTORS; j++) sums[i][j] += a(i, k) * row[j];
  }
#pragma GCC unroll 8
  for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 8
    for (int j = 0; j < VECTORS; j++) {
      float* place = c.data + i * c.down + j * LANES;
      at(place) = add ? at(place) + sums[i][j] : sums[i][j];
    }
}

template <int VECTORS>
inline void strip(Matrix c, Matrix a, Matrix b, Size rows, Size depth, bool add) {
  Size i = 0;
  for (; i + TILE_ROWS <= rows; i += TILE_ROWS) tile<TILE_ROWS, VECTORS>(c.from(i), a.from(i), b, depth, add);
  for (; i + 4 <= rows; i += 4) tile<4, VECTORS>(c.from(i), a.from(i), b, depth, add);
  for (; i < rows; i++) tile<1, VECTORS>(c.from(i), a.from(i), b, depth, add);
}

// c = a @ b, or c += a @ b, within the cache. The rows of b and c are contiguous, and whole vectors long.
[[gnu::noinline]] inline void multiply(Matrix c, Matrix a, Matrix b, Size rows, Size columns, Size depth, bool add) {
  Size j = 0;
  for (; j + TILE_VECTORS * LANES <= columns; j += TILE_VECTORS * LANES)
    strip<TILE_VECTORS>(c.from(0, j), a, b.from(0, j), rows, depth, add);
  for (; j < columns; j += LANES) strip<1>(c.from(0, j), a, b.from(0, j), rows, depth, add);
}

// Turns a square of LANES by LANES. Interleaving its halves, once for each bit of an index, does that.
template <int... LANE>
inline void turn(Matrix to, Matrix from, std::integer_sequence<int, LANE...>) {
  Floats rows[] = {at(&from(LANE, 0))...};
#pragma GCC unroll 4
  for (int bit = 1; bit < LANES; bit *= 2) {
    Floats before[] = {rows[LANE]...};
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) {
      Floats even = before[i], odd = before[i + LANES / 2];
      rows[2 * i] = Floats{(LANE % 2 ? odd : even)[LANE / 2]...};
      rows[2 * i + 1] = Floats{(LANE % 2 ? odd : even)[(LANES + LANE) / 2]...};
    }
  }
  ((at(&to(0, LANE)) = rows[LANE]), ...);
}

inline void copy(Matrix to, Matrix from, Size rows, Size columns) {
  if (from.across != 1 && from.down == 1) {  // read along the source's memory
    std::swap(rows, columns);
    to = to.T(), from = from.T();
  }
  Size whole = from.across == 1 ? columns / LANES * LANES : 0, turned = to.down == 1 ? rows / LANES * LANES : 0;
  for (Size i = 0; i < turned; i += LANES)
    for (Size j = 0; j < whole; j += LANES) turn(to.from(i, j), from.from(i, j), std::make_integer_sequence<int, LANES>());
  for (Size i = 0; i < rows; i++) {
    Size j = i < turned ? whole : 0;
    if (to.across == 1)
      for (; j < whole; j += LANES) at(&to(i, j)) = at(&from(i, j));
    for (; j < columns; j++) to(i, j) = from(i, j);
  }
}
