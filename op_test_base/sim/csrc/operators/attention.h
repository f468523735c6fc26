// One head of scaled dot-product attention, over any layout of its operands.
#pragma once

#include "provide.h"

namespace sim {

// The vectors of one head, one for each token.
struct Tokens {
  double* first;
  int64_t count, stride, size;

  double* operator[](int64_t token) const { return first + token * stride; }
};

inline double dot(const double* x, const double* y, int64_t size) {
  double sum = 0;
  for (int64_t i = 0; i < size; ++i) sum += x[i] * y[i];
  return sum;
}

inline void add_scaled(double* sum, double factor, const double* x, int64_t size) {
  for (int64_t i = 0; i < size; ++i) sum[i] += factor * x[i];
}

// A term for each score: [batch or 1, heads or 1, queries, keys].
class AttentionMask {
 public:
  explicit AttentionMask(const Optional& mask) {
    if (!given(mask)) return;
    require(mask->dims().size() == 4 && is_floating(mask->dtype()), "a floating mask of four axes");
    terms_ = read(*mask), dims_ = mask->dims();
  }

  double at(int64_t sequence, int64_t head, int64_t query, int64_t key) const {
    if (terms_.empty()) return 0;
    require(key < dims_[3], "a mask as long as the keys");
    return terms_[((sequence % dims_[0] * dims_[1] + head % dims_[1]) * dims_[2] + query % dims_[2]) *
                      dims_[3] +
                  key];
  }

 private:
  Numbers terms_;
  phi::DDim dims_;
};

// What the newer forms of flash attention add to a mask.
struct Sparsity {
  std::function<bool(int64_t sequence, int64_t head, int64_t query, int64_t key)> hides;
  int64_t left = -1, right = -1;  // how far a query sees from its own place; -1 is without limit
  double softcap = 0;
};

struct Head {
  Tokens queries, keys, values;
  double scale;
  bool causal;  // the last query sees every key, and each earlier one a key less
  const AttentionMask& mask;
  int64_t sequence, index;
  Sparsity sparsity;

  bool sees(int64_t query, int64_t key) const {
    int64_t ahead = key - (query + keys.count - queries.count);
    return (sparsity.left < 0 || -ahead <= sparsity.left) &&
           (sparsity.right < 0 || ahead <= sparsity.right) &&
           !(sparsity.hides && sparsity.hides(sequence, index, query, key));
  }

  Numbers scores(int64_t query) const {
    Numbers row(std::max<int64_t>(causal ? keys.count - (queries.count - 1 - query) : keys.count, 0));
    for (size_t key = 0; key < row.size(); ++key) {
      double product = scale * dot(queries[query], keys[key], keys.size), cap = sparsity.softcap;
      if (cap > 0) product = cap * std::tanh(product / cap);
      row[key] = sees(query, key) ? product + mask.at(sequence, index, query, key) : -INFINITY;
    }
    return row;
  }

  // Adds the query's result to `out`, and returns the logarithm of its softmax's denominator.
  // A query that sees no key adds nothing.
  double attend(int64_t query, double* out) const {
    Numbers row = scores(query);
    double largest = -INFINITY, total = 0;
    for (double score : row) largest = std::isnan(score) || score > largest ? score : largest;
    if (largest == -INFINITY) return INFINITY;
    for (double score : row) total += std::exp(score - largest);
    for (size_t key = 0; key < row.size(); ++key)
      add_scaled(out, std::exp(row[key] - largest) / total, values[key], values.size);
    return largest + std::log(total);
  }
};

// With grouped heads, neighbouring query heads share one head of keys and values.
inline int64_t key_head_of(int64_t head, int64_t heads, int64_t key_heads) {
  require(key_heads > 0 && heads % key_heads == 0, "a whole number of query heads for each key head");
  return head / (heads / key_heads);
}

}  // namespace sim
