// The kernels of attention that are older than flash attention, or come from other libraries.
#include "flash_attention.h"
#include "matrix.h"

namespace sim::fused_attention {

FlashAttention dot_product_of(const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                              const Optional& bias, double scale, const std::string& mask_type,
                              const std::string& bias_type) {
  bool causal = mask_type == "causal";
  not_simulated(!causal && mask_type != "none", "masks of padding");
  not_simulated(causal && q.dims()[1] != k.dims()[1], "a causal mask for unequal lengths");
  not_simulated(bias_type == "pre_scale_bias", "a bias before the scale");
  return {q, k, v, Spans::even(q), Spans::even(k), bias_type == "none" ? Optional() : bias, scale, causal};
}

void dot_product(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                 const Optional& bias, const Optional& /*query_starts*/, const Optional& /*key_starts*/,
                 float scale, float dropout, bool is_training, const std::string& mask_type,
                 const std::string& bias_type, DenseTensor* out, DenseTensor* softmax_lse,
                 DenseTensor* rng_state) {
  not_simulated(dropout && is_training, "dropout");
  dot_product_of(q, k, v, bias, scale, mask_type, bias_type).forward(context, out, softmax_lse, rng_state);
}

void dot_product_grad(const Context& context, const DenseTensor& q, const DenseTensor& k,
                      const DenseTensor& v, const Optional& bias, const Optional& /*query_starts*/,
                      const Optional& /*key_starts*/, const DenseTensor& /*out*/,
                      const DenseTensor& /*softmax_lse*/, const DenseTensor& /*rng_state*/,
                      const DenseTensor& out_grad, float scale, float /*dropout*/,
                      const std::string& mask_type, const std::string& bias_type, DenseTensor* q_grad,
                      DenseTensor* k_grad, DenseTensor* v_grad, DenseTensor* bias_grad) {
  not_simulated(bias_grad && given(bias), "the gradient of the bias");
  dot_product_of(q, k, v, bias, scale, mask_type, bias_type)
      .backward(context, out_grad, q_grad, k_grad, v_grad);
}

// One step of decoding. Like Paddle's kernel, it takes a mask and never reads it.
void qkv_unpack(const Context& context, const DenseTensor& q, const DenseTensor& k, const DenseTensor& v,
                const Optional& /*mask*/, DenseTensor* out) {
  require(q.dims()[1] == 1, "one query for each sequence");
  FlashAttention(q, k, v, Spans::even(q), Spans::even(k), {}, 1 / std::sqrt(last_length(q)), false)
      .forward(context, out, nullptr, nullptr);
}

// Projects [batch, tokens, width] to queries, keys and values, and attends.
void multihead(const Context& context, const DenseTensor& x, const DenseTensor& w, const DenseTensor& bias,
               const Optional& terms, bool /*transpose_q*/, bool /*transpose_k*/, bool /*transpose_v*/,
               float scale, int heads, DenseTensor* out) {
  int64_t batch = x.dims()[0], tokens = x.dims()[1], width = last_length(w), size = width / heads;
  Numbers qkv = (Matrix(x) * Matrix(read(w), 0, w.dims()[0], 3 * width)).with_bias(bias);
  Numbers results(batch * tokens * width);
  AttentionMask mask(terms);
  for (int64_t sequence = 0; sequence < batch; ++sequence)
    for (int64_t index = 0; index < heads; ++index) {
      auto part = [&](int64_t slot) {
        return Tokens{qkv.data() + (sequence * tokens * 3 + slot) * width + index * size, tokens, 3 * width,
                      size};
      };
      Head head{part(0), part(1), part(2), scale, false, mask, sequence, index};
      for (int64_t query = 0; query < tokens; ++query)
        head.attend(query, &results[(sequence * tokens + query) * width + index * size]);
    }
  write(context, out, {batch, tokens, width}, x.dtype(), results);
}

// Row r of each square is a softmax of its first r + 1 elements, and zeros.
void triangular_softmax(const Context& context, const DenseTensor& x, DenseTensor* out) {
  int64_t width = last_length(x);
  require(x.dims().size() == 4 && x.dims()[2] == width, "square scores of four axes");
  Numbers scores = read(x), shares(scores.size());
  for (int64_t start = 0; start < scores.size(); start += width) {
    int64_t end = start + start / width % width + 1;
    double largest = *std::max_element(&scores[start], &scores[start] + (end - start)), total = 0;
    for (int64_t i = start; i < end; ++i) total += shares[i] = std::exp(scores[i] - largest);
    for (int64_t i = start; i < end; ++i) shares[i] /= total;
  }
  write_like(context, out, x, shares);
}

void triangular_softmax_grad(const Context& context, const DenseTensor& out, const DenseTensor& out_grad,
                             DenseTensor* x_grad) {
  int64_t width = last_length(out);
  Numbers shares = read(out), upstream = read(out_grad), of_x(shares.size());
  for (int64_t start = 0; start < shares.size(); start += width) {
    int64_t count = start / width % width + 1;
    double expected = dot(&shares[start], &upstream[start], count);
    for (int64_t i = start; i < start + count; ++i) of_x[i] = shares[i] * (upstream[i] - expected);
  }
  write_like(context, x_grad, out, of_x);
}

// Keeps the tokens that are attended to most.
void token_prune(const Context& context, const DenseTensor& attention, const DenseTensor& x,
                 const DenseTensor& mask, const DenseTensor& new_mask, bool keep_first, bool keep_order,
                 DenseTensor* out, DenseTensor* indices_out) {
  int64_t batch = x.dims()[0], tokens = x.dims()[1], width = x.dims()[2], kept = new_mask.dims()[2];
  require(kept <= tokens && mask.dims() == attention.dims(), "masks that suit the attention");
  Numbers shares = read(attention), signs = read(mask), rows = read(x), totals(batch * tokens), results,
          indices;
  for (size_t i = 0; i < shares.size(); ++i)
    if (signs[i] >= 0) totals[i / (shares.size() / batch) * tokens + i % tokens] += shares[i];
  for (int64_t first = 0; first < totals.size(); first += tokens) {
    if (keep_first) totals[first] = INFINITY;
    std::multimap<double, int64_t, std::greater<>> ranking;
    for (int64_t token = 0; token < tokens; ++token) ranking.emplace(totals[first + token], token);
    Numbers chosen;
    for (auto at = ranking.begin(); chosen.size() < kept; ++at) chosen.push_back(at->second);
    if (keep_order) std::sort(chosen.begin(), chosen.end());
    for (int64_t token : chosen) append(results, Matrix(rows, (first + token) * width, 1, width).numbers);
    append(indices, chosen);
  }
  write(context, out, {batch, kept, width}, x.dtype(), results);
  write(context, indices_out, {batch, kept}, DataType::INT64, indices);
}

Extension offer([](C_DeviceInterface&) {
  provide<&dot_product>("fused_dot_product_attention", kUpToFloat32);
  provide<&dot_product_grad>("fused_dot_product_attention_grad", kUpToFloat32);
  provide<&qkv_unpack>("qkv_unpack_mha", kUpToFloat32);
  provide<&multihead>("multihead_matmul", kUpToFloat32);
  provide<&triangular_softmax>("fused_softmax_mask_upper_triangle", kUpToFloat32);
  provide<&triangular_softmax_grad>("fused_softmax_mask_upper_triangle_grad", kUpToFloat32);
  provide<&token_prune>("fused_token_prune", kFloats);
});

}  // namespace sim::fused_attention
