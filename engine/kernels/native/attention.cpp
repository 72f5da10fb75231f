// Causal attention in blocks, which never holds more scores than fit the cache.
//
// Scores are [key, query], so a vector holds several queries, and the softmax needs no sum across its lanes.
// They are kept in units of log 2. The queries stand at the keys' last positions.
#include <cmath>

#include "tiles.h"

struct Shape {
  Size batch, heads, key_heads, queries, keys, head_size;
  Size reach;  // the earlier keys that a query sees
};

namespace {

constexpr Size QUERIES = 64, KEYS = 96;
static_assert(KEYS >= QUERIES, "each query must see a key of its first block, also within a window");
constexpr float HIDDEN = -INFINITY;

void transposed(Scratch& to, Matrix from, Size count, Size head_size, float factor) {
  for (Size d = 0; d < head_size; d++)
    for (Size q = 0; q < QUERIES; q++) to(d, q) = q < count ? from(q, d) * factor : 0;
}

// Of `keys` keys from `first_key`, for a block of queries whose first stands at `position`.
void score(Matrix scores, Matrix key, Matrix queries, Size first_key, Size keys, Size position, Shape s) {
  multiply(scores, key.from(first_key), queries, keys, QUERIES, s.head_size, false);
  for (Size k = std::max<Size>(0, position - first_key + 1); k < keys; k++)
    std::fill_n(&scores(k, 0), first_key + k - position, HIDDEN);
  for (Size k = 0, beyond = first_key + s.reach + 1 - position; k < keys && beyond < QUERIES; k++, beyond++)
    std::fill_n(&scores(k, beyond), QUERIES - beyond, HIDDEN);
}

}  // namespace

// `totals` is [batch, heads, queries]: the log of each softmax's denominator.
extern "C" void attend(Heads out, float* totals, Heads query, Heads key, Heads value, Shape s, float scale, Size threads) {
  Size blocks = (s.queries + QUERIES - 1) / QUERIES, group = s.heads / s.key_heads;
#pragma omp parallel num_threads(threads)
  {
    Scratch queries(s.head_size, QUERIES), sums(s.head_size, QUERIES), scores(KEYS, QUERIES);
#pragma omp for schedule(dynamic)
    for (Size task = 0; task < s.batch * s.heads * blocks; task++) {
      Size b = task / blocks / s.heads, h = task / blocks % s.heads, first = (blocks - 1 - task % blocks) * QUERIES;
      Size count = std::min(QUERIES, s.queries - first), position = s.keys - s.queries + first;
      Size earliest = std::max<Size>(0, position - s.reach);
      float top[QUERIES], total[QUERIES] = {};
      std::fill_n(top, QUERIES, HIDDEN);
      transposed(queries, query.of(b, h).from(first), count, s.head_size, scale * LOG2_E);
      for (Size start = earliest; start < position + count; start += KEYS) {
        Size keys = std::min(KEYS, position + count - start);
        score(scores, key.of(b, h / group), queries, start, keys, position, s);
        for (Size q = 0; q < QUERIES; q += LANES) {
          Floats largest = at(top + q), added = {};
          for (Size k = 0; k < keys; k++) largest = at(&scores(k, q)) > largest ? at(&scores(k, q)) : largest;
          for (Size k = 0; k < keys; k++) added += at(&scores(k, q)) = exp2_of(at(&scores(k, q)) - largest);
          Floats kept = exp2_of(at(top + q) - largest);
          at(top + q) = largest, at(total + q) = at(total + q) * kept + added;
          for (Size d = 0; d < s.head_size; d++) at(&sums(d, q)) *= kept;
        }
        multiply(sums, value.of(b, h / group).from(start).T(), scores, s.head_size, QUERIES, keys, start > earliest);
      }
      Matrix result = out.of(b, h).from(first);
      for (Size q = 0; q < count; q++) {
        float share = 1 / total[q];
        for (Size d = 0; d < s.head_size; d++) result(q, d) = sums(d, q) * share;
        totals[(b * s.heads + h) * s.queries + first + q] = top[q] + std::log2(total[q]);
      }
    }
  }
}

// `of_key` and `of_value` are zeros with a head for each query head, so that no two threads add to one number.
extern "C" void attend_backward(Heads of_query, Heads of_key, Heads of_value, Heads of_out, Heads out, float* totals,
                                Heads query, Heads key, Heads value, Shape s, float scale, Size threads) {
  Size group = s.heads / s.key_heads, size = s.head_size;
#pragma omp parallel num_threads(threads)
  {
    Scratch queries(size, QUERIES), slopes(size, QUERIES), sums(size, QUERIES);
    Scratch query_rows(QUERIES, size), slope_rows(QUERIES, size), odds(KEYS, QUERIES), of_scores(KEYS, QUERIES);
#pragma omp for schedule(dynamic)
    for (Size task = 0; task < s.batch * s.heads; task++) {
      Size b = task / s.heads, h = task % s.heads;
      Matrix own_key = key.of(b, h / group), own_value = value.of(b, h / group);
      for (Size first = 0; first < s.queries; first += QUERIES) {
        Size count = std::min(QUERIES, s.queries - first), position = s.keys - s.queries + first;
        Size earliest = std::max<Size>(0, position - s.reach);
        copy(query_rows, query.of(b, h).from(first), count, size);
        copy(slope_rows, of_out.of(b, h).from(first), count, size);
        transposed(queries, query_rows, count, size, scale * LOG2_E);
        transposed(slopes, slope_rows, count, size, 1);
        float total[QUERIES] = {}, mean[QUERIES] = {};  // the mean is that of the odds' gradients
        for (Size q = 0; q < count; q++) {
          Floats products = {};
          for (Size d = 0; d < size; d += LANES) products += at(&slope_rows(q, d)) * at(&out.of(b, h)(first + q, d));
          mean[q] = sum_of(products);
          total[q] = totals[task * s.queries + first + q];
        }
        for (Size start = earliest; start < position + count; start += KEYS) {
          Size keys = std::min(KEYS, position + count - start);
          score(odds, own_key, queries, start, keys, position, s);
          multiply(of_scores, own_value.from(start), slopes, keys, QUERIES, size, false);
          for (Size k = 0; k < keys; k++)
            for (Size q = 0; q < QUERIES; q += LANES) {
              Floats odd = at(&odds(k, q)) = exp2_of(at(&odds(k, q)) - at(total + q));
              at(&of_scores(k, q)) = odd * (at(&of_scores(k, q)) - at(mean + q)) * scale;
            }
          multiply(of_value.of(b, h).from(start), odds, slope_rows, keys, size, count, true);
          multiply(of_key.of(b, h).from(start), of_scores, query_rows, keys, size, count, true);
          multiply(sums, own_key.from(start).T(), of_scores, size, QUERIES, keys, start > earliest);
        }
        copy(of_query.of(b, h).from(first), sums.T(), count, size);
      }
    }
  }
}
