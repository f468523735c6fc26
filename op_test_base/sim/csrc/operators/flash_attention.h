// Attention over whole sequences, and its gradient, for every form of flash attention.
#pragma once

#include "attention.h"

namespace sim {

// Where each sequence lies among the tokens of a tensor.
struct Spans {
  Numbers starts, counts;

  static Spans even(const DenseTensor& padded) {
    require(padded.dims().size() == 4, "tensors of [batch, tokens, heads, head size]");
    Spans spans{{}, Numbers(padded.dims()[0], padded.dims()[1])};
    for (int64_t sequence = 0; sequence < padded.dims()[0]; ++sequence)
      spans.starts.push_back(sequence * padded.dims()[1]);
    return spans;
  }

  static Spans between(const DenseTensor& cumulative_lengths) {
    Numbers bounds = read(cumulative_lengths);
    require(!bounds.empty() && bounds[0] >= 0 && std::is_sorted(bounds.begin(), bounds.end()),
            "cumulative lengths that rise from 0");
    Spans spans{{bounds.begin(), bounds.end() - 1}};
    for (size_t i = 1; i < bounds.size(); ++i) spans.counts.push_back(bounds[i] - bounds[i - 1]);
    return spans;
  }
};

// A tensor of [..., heads, size], whose leading axes run through the tokens of one sequence after another.
struct Packed {
  Packed(const DenseTensor& like, Numbers numbers, const Spans& spans)
      : numbers(std::move(numbers)),
        spans(spans),
        heads(like.dims().at(like.dims().size() - 2)),
        size(last_length(like)) {
    for (size_t i = 0; i < spans.starts.size(); ++i)
      require((spans.starts[i] + spans.counts[i]) * heads * size <= this->numbers.size(),
              "sequences that lie inside their tensor");
  }

  Packed(const DenseTensor& tensor, const Spans& spans) : Packed(tensor, read(tensor), spans) {}

  static Packed zeros(const DenseTensor& like, const Spans& spans) {
    return {like, Numbers(like.numel()), spans};
  }

  Tokens of(int64_t sequence, int64_t head) {
    int64_t start = spans.starts.at(sequence), count = spans.counts.at(sequence);
    return {numbers.data() + (start * heads + head) * size, count, heads * size, size};
  }

  Numbers numbers;
  Spans spans;
  int64_t heads, size;
};

class FlashAttention {
 public:
  FlashAttention(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v, const Spans& of_queries,
                 const Spans& of_keys, const Optional& mask, double scale, bool causal,
                 Sparsity sparsity = {})
      : q_(q),
        k_(k),
        v_(v),
        queries_(q, of_queries),
        keys_(k, of_keys),
        values_(v, of_keys),
        mask_(mask),
        scale_(scale),
        causal_(causal),
        sparsity_(std::move(sparsity)) {
    require(k.dims() == v.dims() && last_length(k) == last_length(q),
            "one head size for queries, keys and values");
  }

  // softmax_lse is [batch, heads, tokens], or [heads, tokens] where the sequences lie end to end.
  void forward(const Context& context, DenseTensor* out, DenseTensor* softmax_lse, DenseTensor* seed_offset) {
    Packed results = Packed::zeros(q_, queries_.spans);
    Numbers logarithms(leading_size(q_));
    int64_t heads = queries_.heads, tokens = q_.dims()[q_.dims().size() - 3];
    for_each_head([&](const Head& head, int64_t) {
      for (int64_t query = 0; query < head.queries.count; ++query) {
        int64_t token = queries_.spans.starts[head.sequence] + query;
        logarithms[(token / tokens * heads + head.index) * tokens + token % tokens] =
            head.attend(query, results.of(head.sequence, head.index)[query]);
      }
    });
    write_like(context, out, q_, results.numbers);
    auto dims = q_.dims().size() == 4 ? phi::DDim{q_.dims()[0], heads, tokens} : phi::DDim{heads, tokens};
    write(context, softmax_lse, dims, DataType::FLOAT32, logarithms);
    write(context, seed_offset, {2}, DataType::INT64, {0, 0});
  }

  // It attends again: the saved result is rounded, and cancels against the values.
  void backward(const Context& context, const DenseTensor& out_grad, DenseTensor* q_grad, DenseTensor* k_grad,
                DenseTensor* v_grad) {
    Packed upstreams(out_grad, queries_.spans);
    Packed of_q = Packed::zeros(q_, queries_.spans), of_k = Packed::zeros(k_, keys_.spans), of_v = of_k;
    int64_t size = queries_.size;
    for_each_head([&](const Head& head, int64_t key_head) {
      for (int64_t query = 0; query < head.queries.count; ++query) {
        double* upstream = upstreams.of(head.sequence, head.index)[query];
        Numbers result(size), scores = head.scores(query);
        double logarithm = head.attend(query, result.data()), expected = dot(upstream, result.data(), size);
        for (size_t key = 0; key < scores.size(); ++key) {
          if (!head.sees(query, key)) continue;
          double weight = std::exp(scores[key] - logarithm);
          double slope = sparsity_.softcap > 0 ? 1 - std::pow(scores[key] / sparsity_.softcap, 2) : 1;
          double of_product = scale_ * slope * weight * (dot(upstream, head.values[key], size) - expected);
          add_scaled(of_q.of(head.sequence, head.index)[query], of_product, head.keys[key], size);
          add_scaled(of_k.of(head.sequence, key_head)[key], of_product, head.queries[query], size);
          add_scaled(of_v.of(head.sequence, key_head)[key], weight, upstream, size);
        }
      }
    });
    write_like(context, q_grad, q_, of_q.numbers);
    write_like(context, k_grad, k_, of_k.numbers);
    write_like(context, v_grad, v_, of_v.numbers);
  }

  void for_each_head(const std::function<void(const Head&, int64_t key_head)>& action) {
    for (int64_t sequence = 0; sequence < queries_.spans.starts.size(); ++sequence)
      for (int64_t head = 0; head < queries_.heads; ++head) {
        int64_t key_head = key_head_of(head, queries_.heads, keys_.heads);
        action({queries_.of(sequence, head), keys_.of(sequence, key_head), values_.of(sequence, key_head),
                scale_, causal_, mask_, sequence, head, sparsity_},
               key_head);
      }
  }

 private:
  const DenseTensor &q_, &k_, &v_;
  Packed queries_, keys_, values_;
  AttentionMask mask_;
  double scale_;
  bool causal_;
  Sparsity sparsity_;
};

}  // namespace sim
