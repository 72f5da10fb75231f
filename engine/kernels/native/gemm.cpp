// A matrix product that takes its operands as they lie, and can add to its result.
#include "tiles.h"

namespace {

constexpr Size PANEL = TILE_VECTORS * LANES;
// A block of b stays in the second-level cache, and the rows of a pass by it.
constexpr Size DEPTH = 384, WIDTH = 384, HEIGHT = 96;

void part_of_product(Matrix c, Matrix a, Matrix b, Size rows, Size columns, Size depth, bool add) {
  thread_local Scratch panels(WIDTH / PANEL * DEPTH, PANEL), by_rows(HEIGHT, DEPTH + 16), by_columns(DEPTH, HEIGHT);
  thread_local Scratch edge(HEIGHT, PANEL);
  Matrix left = a.across == 1 ? Matrix(by_rows) : by_columns.T();
  for (Size j = 0; j < columns; j += WIDTH) {
    Size width = std::min(WIDTH, columns - j);
    for (Size k = 0; k < depth; k += DEPTH) {
      Size deep = std::min(DEPTH, depth - k);
      bool adds = add || k;
      for (Size p = 0; p < width; p += PANEL)
        copy(panels.from(p / PANEL * DEPTH), b.from(k, j + p), deep, std::min(PANEL, width - p));
      for (Size i = 0; i < rows; i += HEIGHT) {
        Size height = std::min(HEIGHT, rows - i);
        copy(left, a.from(i, k), height, deep);
        for (Size p = 0; p < width; p += PANEL) {
          Matrix out = c.from(i, j + p), panel = panels.from(p / PANEL * DEPTH);
          if (p + PANEL <= width) {
            multiply(out, left, panel, height, PANEL, deep, adds);
            continue;
          }
          if (adds) copy(edge, out, height, width - p);
          multiply(edge, left, panel, height, PANEL, deep, adds);
          copy(out, edge, height, width - p);
        }
      }
    }
  }
}

}  // namespace

// c = a @ b, or c += a @ b. The rows of c are contiguous, and depth > 0. Threads share out the longer side of c.
extern "C" void product(Matrix c, Matrix a, Matrix b, Size rows, Size columns, Size depth, Size add, Size threads) {
  bool by_rows = rows >= columns;
  Size side = by_rows ? rows : columns, unit = by_rows ? TILE_ROWS : PANEL;
  Size share = (side + unit * threads - 1) / (unit * threads) * unit;
#pragma omp parallel for num_threads(threads)
  for (Size first = 0; first < side; first += share) {
    Size count = std::min(share, side - first);
    if (by_rows)
      part_of_product(c.from(first), a.from(first), b, count, columns, depth, add);
    else
      part_of_product(c.from(0, first), a, b.from(0, first), rows, count, depth, add);
  }
}
