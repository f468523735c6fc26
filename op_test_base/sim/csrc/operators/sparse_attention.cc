// Flash attention that hides keys by rule: flashmask's bounds of rows, and the windows of version 3.
#include "flash_attention.h"

namespace sim::sparse_attention {

// For each key, the queries that do not see it: [batch, heads, keys, 1, 2 or 4 bounds].
Sparsity by_bounds(const DenseTensor& q, const DenseTensor& indices, bool causal) {
  phi::DDim dims = indices.dims();
  require(dims.size() == 4 && (dims[3] == 2 || dims[3] == (causal ? 1 : 4)), "bounds that suit the mask");
  int64_t heads = q.dims()[2];
  auto bounds = std::make_shared<Numbers>(read(indices));
  return {[=](int64_t sequence, int64_t head, int64_t query, int64_t key) {
    const double* at =
        &bounds->at(((sequence * dims[1] + key_head_of(head, heads, dims[1])) * dims[2] + key) * dims[3]);
    if (dims[3] == 1) return query >= at[0];
    if (dims[3] == 2 && !causal) return query >= at[0] || query < at[1];
    return (at[0] <= query && query < at[1]) || (dims[3] == 4 && at[2] <= query && query < at[3]);
  }};
}

FlashAttention flashmask_of(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                            const DenseTensor& indices, double scale, bool causal) {
  return {q, k, v, Spans::even(q), Spans::even(k), {}, scale, causal, by_bounds(q, indices, causal)};
}

void flashmask(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
               const DenseTensor& indices, const Optional& /*fixed_seed_offset*/, float dropout, bool causal,
               bool return_softmax, bool is_test, const std::string& /*rng_name*/, DenseTensor* out,
               DenseTensor* /*softmax*/, DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  not_simulated((dropout && !is_test) || return_softmax, "dropout and return_softmax");
  flashmask_of(q, k, v, indices, 1 / std::sqrt(last_length(q)), causal)
      .forward(context, out, softmax_lse, seed_offset);
}

void flashmask_grad(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                    const DenseTensor& indices, const DenseTensor& /*out*/,
                    const DenseTensor& /*softmax_lse*/, const DenseTensor& /*seed_offset*/,
                    const DenseTensor& out_grad, float /*dropout*/, bool causal, DenseTensor* q_grad,
                    DenseTensor* k_grad, DenseTensor* v_grad) {
  flashmask_of(q, k, v, indices, 1 / std::sqrt(last_length(q)), causal)
      .backward(context, out_grad, q_grad, k_grad, v_grad);
}

void flashmask_v2(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                  const DenseTensor& indices, const Optional& block_mask, float scale, bool causal,
                  DenseTensor* out, DenseTensor* softmax_lse) {
  not_simulated(given(block_mask), "a mask of blocks");
  flashmask_of(q, k, v, indices, scale, causal).forward(context, out, softmax_lse, nullptr);
}

void flashmask_v2_grad(const Context& context, const DenseTensor& q, const DenseTensor& k,
                       const DenseTensor& v, const DenseTensor& /*out*/, const DenseTensor& /*softmax_lse*/,
                       const DenseTensor& indices, const Optional& /*block_mask*/,
                       const DenseTensor& out_grad, float scale, bool causal, DenseTensor* q_grad,
                       DenseTensor* k_grad, DenseTensor* v_grad) {
  flashmask_of(q, k, v, indices, scale, causal).backward(context, out_grad, q_grad, k_grad, v_grad);
}

void v3(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
        const Optional& q_v, const Optional& q_descale, const Optional& k_descale, const Optional& v_descale,
        float scale, bool causal, int left, int right, float softcap, int /*num_splits*/,
        bool /*manual_set_pack_gqa*/, bool /*pack_gqa*/, int /*sm_margin*/, DenseTensor* out,
        DenseTensor* softmax_lse) {
  not_simulated(given(q_v) || given(q_descale) || given(k_descale) || given(v_descale), "q_v and float8");
  FlashAttention(q, k, v, Spans::even(q), Spans::even(k), {}, scale, causal, {{}, left, right, softcap})
      .forward(context, out, softmax_lse, nullptr);
}

void v3_grad(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
             const DenseTensor& /*out*/, const DenseTensor& /*softmax_lse*/, const DenseTensor& out_grad,
             float scale, bool causal, int left, int right, float softcap, int /*sm_margin*/,
             DenseTensor* q_grad, DenseTensor* k_grad, DenseTensor* v_grad) {
  FlashAttention(q, k, v, Spans::even(q), Spans::even(k), {}, scale, causal, {{}, left, right, softcap})
      .backward(context, out_grad, q_grad, k_grad, v_grad);
}

void v3_varlen(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
               const DenseTensor& query_starts, const DenseTensor& key_starts, const Optional& used_queries,
               const Optional& used_keys, const Optional& q_v, const Optional& q_descale,
               const Optional& k_descale, const Optional& v_descale, const phi::Scalar& /*max_seqlen_q*/,
               const phi::Scalar& /*max_seqlen_k*/, float scale, bool causal, int left, int right,
               float softcap, int /*num_splits*/, bool /*manual_set_pack_gqa*/, bool /*pack_gqa*/,
               int /*sm_margin*/, DenseTensor* out, DenseTensor* softmax_lse) {
  not_simulated(given(q_v) || given(q_descale) || given(k_descale) || given(v_descale), "q_v and float8");
  not_simulated(given(used_queries) || given(used_keys), "sequences that are used in part");
  FlashAttention(q, k, v, Spans::between(query_starts), Spans::between(key_starts), {}, scale, causal,
                 {{}, left, right, softcap})
      .forward(context, out, softmax_lse, nullptr);
}

void v3_varlen_grad(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                    const DenseTensor& /*out*/, const DenseTensor& /*softmax_lse*/,
                    const DenseTensor& query_starts, const DenseTensor& key_starts,
                    const Optional& /*used_queries*/, const Optional& /*used_keys*/,
                    const DenseTensor& out_grad, float scale, const phi::Scalar& /*max_seqlen_q*/,
                    const phi::Scalar& /*max_seqlen_k*/, bool causal, int left, int right, float softcap,
                    int /*sm_margin*/, DenseTensor* q_grad, DenseTensor* k_grad, DenseTensor* v_grad) {
  FlashAttention(q, k, v, Spans::between(query_starts), Spans::between(key_starts), {}, scale, causal,
                 {{}, left, right, softcap})
      .backward(context, out_grad, q_grad, k_grad, v_grad);
}

Extension offer([](C_DeviceInterface&) {
  provide<&flashmask>("flashmask_attention", kUpToFloat32);
  provide<&flashmask_grad>("flashmask_attention_grad", kUpToFloat32);
  if (!kHasLargeModelOperators) return;
  provide<&flashmask_v2>("flashmask_attention_v2", kHalves);
  provide<&flashmask_v2_grad>("flashmask_attention_v2_grad", kHalves);
  provide<&v3>("flash_attn_v3", kHalves);
  provide<&v3_grad>("flash_attn_v3_grad", kHalves);
  provide<&v3_varlen>("flash_attn_v3_varlen", kHalves);
  provide<&v3_varlen_grad>("flash_attn_v3_varlen_grad", kHalves);
});

}  // namespace sim::sparse_attention
