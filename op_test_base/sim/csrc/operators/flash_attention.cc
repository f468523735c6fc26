// Attention over whole sequences: flash_attn, flash_attn_unpadded, their gradients, and the variable-length
// one.
#include "flash_attention.h"

namespace sim {
namespace {

void flash_attn(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                const Optional& /*fixed_seed_offset*/, const Optional& mask, float dropout, bool causal,
                bool return_softmax, bool is_test, const std::string& /*rng_name*/, DenseTensor* out,
                DenseTensor* /*softmax*/, DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  not_simulated((dropout && !is_test) || return_softmax, "dropout and return_softmax");
  FlashAttention(q, k, v, Spans::even(q), Spans::even(k), mask, 1 / std::sqrt(last_length(q)), causal)
      .forward(context, out, softmax_lse, seed_offset);
}

void flash_attn_grad(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                     const DenseTensor& /*out*/, const DenseTensor& /*softmax_lse*/,
                     const DenseTensor& /*seed_offset*/, const Optional& mask, const DenseTensor& out_grad,
                     float /*dropout*/, bool causal, DenseTensor* q_grad, DenseTensor* k_grad,
                     DenseTensor* v_grad) {
  FlashAttention(q, k, v, Spans::even(q), Spans::even(k), mask, 1 / std::sqrt(last_length(q)), causal)
      .backward(context, out_grad, q_grad, k_grad, v_grad);
}

// Each key's share of the attention, summed over the queries.
void reduced_scores(const Context& context, const DenseTensor& q, const DenseTensor& k,
                    const DenseTensor& softmax_lse, DenseTensor* out) {
  int64_t queries = q.dims()[1], heads = q.dims()[2], keys = k.dims()[1];
  Numbers logarithms = read(softmax_lse), sums(q.dims()[0] * heads * keys);
  FlashAttention(q, k, k, Spans::even(q), Spans::even(k), {}, 1 / std::sqrt(last_length(q)), false)
      .for_each_head([&](const Head& head, int64_t) {
        int64_t row = head.sequence * heads + head.index;
        for (int64_t query = 0; query < queries; ++query) {
          Numbers scores = head.scores(query);
          for (int64_t key = 0; key < keys; ++key)
            sums[row * keys + key] += std::exp(scores[key] - logarithms.at(row * queries + query));
        }
      });
  write(context, out, {q.dims()[0], heads, 1, keys}, DataType::FLOAT32, sums);
}

void flash_attn_unpadded(const Context& context, const DenseTensor& q, const DenseTensor& k,
                         const DenseTensor& v, const DenseTensor& query_starts, const DenseTensor& key_starts,
                         const Optional& /*fixed_seed_offset*/, const Optional& mask,
                         const phi::Scalar& /*max_seqlen_q*/, const phi::Scalar& /*max_seqlen_k*/,
                         float scale, float dropout, bool causal, bool return_softmax, bool is_test,
                         const std::string& /*rng_name*/, DenseTensor* out, DenseTensor* /*softmax*/,
                         DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  not_simulated((dropout && !is_test) || return_softmax, "dropout and return_softmax");
  FlashAttention(q, k, v, Spans::between(query_starts), Spans::between(key_starts), mask, scale, causal)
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
  FlashAttention(q, k, v, Spans::between(query_starts), Spans::between(key_starts), mask, scale, causal)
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
  if (kHasLargeModelOperators) provide<&reduced_scores>("calc_reduced_attn_scores", kHalves);
  provide<&variable_length_attention>("variable_length_memory_efficient_attention", kUpToFloat32);
});

}  // namespace
}  // namespace sim
