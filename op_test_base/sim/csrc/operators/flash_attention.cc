// Attention over whole sequences: flash_attn, flash_attn_unpadded, their gradients, and the variable-length
// one.
#include "attention.h"

namespace sim {
namespace {

// A tensor of [..., heads, size], whose leading axes run through the tokens of one sequence after another.
struct Packed {
  Packed(const DenseTensor& like, Numbers numbers, const Numbers& starts)
      : numbers(std::move(numbers)),
        starts(starts),
        heads(like.dims().at(like.dims().size() - 2)),
        size(last_length(like)) {
    require(!starts.empty() && starts[0] >= 0 && std::is_sorted(starts.begin(), starts.end()) &&
                starts.back() * heads * size <= this->numbers.size(),
            "sequences that lie inside their tensor");
  }

  Packed(const DenseTensor& tensor, const Numbers& starts) : Packed(tensor, read(tensor), starts) {}

  static Packed zeros(const DenseTensor& like, const Numbers& starts) {
    return {like, Numbers(like.numel()), starts};
  }

  Tokens of(int64_t sequence, int64_t head) {
    int64_t start = starts.at(sequence), end = starts.at(sequence + 1);
    return {numbers.data() + (start * heads + head) * size, end - start, heads * size, size};
  }

  Numbers numbers, starts;
  int64_t heads, size;
};

Numbers even_starts(const DenseTensor& padded) {
  require(padded.dims().size() == 4, "tensors of [batch, tokens, heads, head size]");
  Numbers starts;
  for (int64_t sequence = 0; sequence <= padded.dims()[0]; ++sequence)
    starts.push_back(sequence * padded.dims()[1]);
  return starts;
}

class FlashAttention {
 public:
  FlashAttention(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                 const Numbers& query_starts, const Numbers& key_starts, const Optional& mask, double scale,
                 bool causal)
      : q_(q),
        k_(k),
        v_(v),
        queries_(q, query_starts),
        keys_(k, key_starts),
        values_(v, key_starts),
        mask_(mask),
        scale_(scale),
        causal_(causal) {
    require(k.dims() == v.dims() && last_length(k) == last_length(q),
            "one head size for queries, keys and values");
  }

  // softmax_lse has a number for each token and head; its layout is the plugin's own affair.
  void forward(const Context& context, DenseTensor* out, DenseTensor* softmax_lse, DenseTensor* seed_offset) {
    Packed results = Packed::zeros(q_, queries_.starts);
    Numbers logarithms(leading_size(q_));
    for_each_head([&](const Head& head, int64_t) {
      for (int64_t query = 0; query < head.queries.count; ++query) {
        int64_t token = queries_.starts[head.sequence] + query;
        logarithms[token * queries_.heads + head.index] =
            head.attend(query, results.of(head.sequence, head.index)[query]);
      }
    });
    write_like(context, out, q_, results.numbers);
    write(context, softmax_lse, {leading_size(q_)}, DataType::FLOAT32, logarithms);
    write(context, seed_offset, {2}, DataType::INT64, {0, 0});
  }

  // It attends again: the saved result is rounded, and cancels against the values.
  void backward(const Context& context, const DenseTensor& out_grad, DenseTensor* q_grad, DenseTensor* k_grad,
                DenseTensor* v_grad) {
    Packed upstreams(out_grad, queries_.starts);
    Packed of_q = Packed::zeros(q_, queries_.starts), of_k = Packed::zeros(k_, keys_.starts), of_v = of_k;
    int64_t size = queries_.size;
    for_each_head([&](const Head& head, int64_t key_head) {
      for (int64_t query = 0; query < head.queries.count; ++query) {
        double* upstream = upstreams.of(head.sequence, head.index)[query];
        Numbers result(size), scores = head.scores(query);
        double logarithm = head.attend(query, result.data()), expected = dot(upstream, result.data(), size);
        for (size_t key = 0; key < scores.size(); ++key) {
          double weight = std::exp(scores[key] - logarithm);
          double of_product = scale_ * weight * (dot(upstream, head.values[key], size) - expected);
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

 private:
  void for_each_head(const std::function<void(const Head&, int64_t key_head)>& action) {
    for (int64_t sequence = 0; sequence + 1 < queries_.starts.size(); ++sequence)
      for (int64_t head = 0; head < queries_.heads; ++head) {
        int64_t key_head = key_head_of(head, queries_.heads, keys_.heads);
        action({queries_.of(sequence, head), keys_.of(sequence, key_head), values_.of(sequence, key_head),
                scale_, causal_, mask_, sequence, head},
               key_head);
      }
  }

  const DenseTensor &q_, &k_, &v_;
  Packed queries_, keys_, values_;
  AttentionMask mask_;
  double scale_;
  bool causal_;
};

void flash_attn(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                const Optional& /*fixed_seed_offset*/, const Optional& mask, float dropout, bool causal,
                bool return_softmax, bool is_test, const std::string& /*rng_name*/, DenseTensor* out,
                DenseTensor* /*softmax*/, DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  not_simulated((dropout && !is_test) || return_softmax, "dropout and return_softmax");
  FlashAttention(q, k, v, even_starts(q), even_starts(k), mask, 1 / std::sqrt(last_length(q)), causal)
      .forward(context, out, softmax_lse, seed_offset);
}

void flash_attn_grad(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                     const DenseTensor& /*out*/, const DenseTensor& /*softmax_lse*/,
                     const DenseTensor& /*seed_offset*/, const Optional& mask, const DenseTensor& out_grad,
                     float /*dropout*/, bool causal, DenseTensor* q_grad, DenseTensor* k_grad,
                     DenseTensor* v_grad) {
  FlashAttention(q, k, v, even_starts(q), even_starts(k), mask, 1 / std::sqrt(last_length(q)), causal)
      .backward(context, out_grad, q_grad, k_grad, v_grad);
}

void flash_attn_unpadded(const Context& context, const DenseTensor& q, const DenseTensor& k,
                         const DenseTensor& v, const DenseTensor& query_starts, const DenseTensor& key_starts,
                         const Optional& /*fixed_seed_offset*/, const Optional& mask,
                         const phi::Scalar& /*max_seqlen_q*/, const phi::Scalar& /*max_seqlen_k*/,
                         float scale, float dropout, bool causal, bool return_softmax, bool is_test,
                         const std::string& /*rng_name*/, DenseTensor* out, DenseTensor* /*softmax*/,
                         DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  not_simulated((dropout && !is_test) || return_softmax, "dropout and return_softmax");
  FlashAttention(q, k, v, read(query_starts), read(key_starts), mask, scale, causal)
      .forward(context, out, softmax_lse, seed_offset);
}

void flash_attn_unpadded_grad(const Context& context, const DenseTensor& q, const DenseTensor& k,
                              const DenseTensor& v, const DenseTensor& query_starts,
                              const DenseTensor& key_starts, const DenseTensor& /*out*/,
                              const DenseTensor& /*softmax_lse*/, const DenseTensor& /*seed_offset*/,
                              const Optional& mask, const DenseTensor& out_grad,
                              const phi::Scalar& /*max_seqlen_q*/, const phi::Scalar& /*max_seqlen_k*/,
                              float scale, float /*dropout*/, bool causal, DenseTensor* q_grad,
                              DenseTensor* k_grad, DenseTensor* v_grad) {
  FlashAttention(q, k, v, read(query_starts), read(key_starts), mask, scale, causal)
      .backward(context, out_grad, q_grad, k_grad, v_grad);
}

// Of [batch, heads, tokens, size], where each sequence uses only its first tokens. The rest of the result is
// 0.
void variable_length_attention(const Context& context, const DenseTensor& q, const DenseTensor& k,
                               const DenseTensor& v, const DenseTensor& query_lengths,
                               const DenseTensor& key_lengths, const Optional& terms, float scale,
                               bool causal, int pre_cache_length, DenseTensor* out) {
  not_simulated(pre_cache_length, "a pre-cache");
  int64_t heads = q.dims()[1];
  phi::DDim dims{q.dims()[0], heads, q.dims()[2], v.dims()[3]};
  Numbers queries = read(q), keys = read(k), values = read(v), results(common::product(dims));
  Numbers rows = read(query_lengths), columns = read(key_lengths);
  AttentionMask mask(terms);
  for (int64_t sequence = 0; sequence < dims[0]; ++sequence)
    for (int64_t index = 0; index < heads; ++index) {
      auto tokens = [&](Numbers& numbers, const phi::DDim& shape, const Numbers& lengths) {
        int64_t own_head = key_head_of(index, heads, shape[1]), count = lengths.at(sequence);
        require(count <= shape[2], "lengths that fit their tensor");
        return Tokens{numbers.data() + (sequence * shape[1] + own_head) * shape[2] * shape[3], count,
                      shape[3], shape[3]};
      };
      Head head{tokens(queries, q.dims(), rows),
                tokens(keys, k.dims(), columns),
                tokens(values, v.dims(), columns),
                scale,
                causal,
                mask,
                sequence,
                index};
      not_simulated(causal && head.queries.count != head.keys.count, "a causal mask for unequal lengths");
      for (int64_t query = 0; query < head.queries.count; ++query)
        head.attend(query, tokens(results, dims, rows)[query]);
    }
  write(context, out, dims, q.dtype(), results);
}

Extension offer_flash_attention([](C_DeviceInterface&) {
  provide<&flash_attn>("flash_attn", kUpToFloat32);
  provide<&flash_attn_grad>("flash_attn_grad", kUpToFloat32);
  provide<&flash_attn_unpadded>("flash_attn_unpadded", kUpToFloat32);
  provide<&flash_attn_unpadded_grad>("flash_attn_unpadded_grad", kUpToFloat32);
  provide<&variable_length_attention>("variable_length_memory_efficient_attention", kUpToFloat32);
});

}  // namespace
}  // namespace sim
