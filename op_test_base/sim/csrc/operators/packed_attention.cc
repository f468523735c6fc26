// Flash attention of one tensor [..., group + 2, key heads, size], in which each token has its queries, its
// keys and its values.
#include "flash_attention.h"

namespace sim::packed_attention {

struct Unpacked {
  Unpacked(const Context& context, const DenseTensor& qkv) {
    std::vector<int64_t> dims = common::vectorize(qkv.dims());
    require(dims.size() >= 4 && dims[dims.size() - 3] >= 3, "queries, keys and values in one tensor");
    int64_t group = dims[dims.size() - 3] - 2, key_heads = dims[dims.size() - 2];
    int64_t width = key_heads * dims.back(), first = 0;
    dims.erase(dims.end() - 3);
    Numbers all = read(qkv);
    for (DenseTensor* part : {&q, &k, &v}) {
      int64_t slots = part == &q ? group : 1;
      Numbers numbers;
      for (auto token = all.begin(); token != all.end(); token += (group + 2) * width)
        numbers.insert(numbers.end(), token + first * width, token + (first + slots) * width);
      dims[dims.size() - 2] = slots * key_heads;
      write(context, part, common::make_ddim(dims), qkv.dtype(), numbers);
      first += slots;
    }
  }

  DenseTensor q, k, v;
};

void backward(const Context& context, FlashAttention attention, const DenseTensor& qkv,
              const DenseTensor& out_grad, DenseTensor* qkv_grad) {
  DenseTensor gradients[3];
  attention.backward(context, out_grad, &gradients[0], &gradients[1], &gradients[2]);
  Numbers parts[] = {read(gradients[0]), read(gradients[1]), read(gradients[2])}, all;
  int64_t tokens = common::flatten_to_2d(qkv.dims(), qkv.dims().size() - 3)[0];
  for (int64_t token = 0; token < tokens; ++token)
    for (const Numbers& part : parts) {
      int64_t width = part.size() / tokens;
      all.insert(all.end(), part.begin() + token * width, part.begin() + (token + 1) * width);
    }
  write_like(context, qkv_grad, qkv, all);
}

FlashAttention dense_of(const Unpacked& parts, const Optional& mask, bool causal) {
  Spans spans = Spans::even(parts.q);
  return {parts.q, parts.k, parts.v, spans, spans, mask, 1 / std::sqrt(last_length(parts.q)), causal};
}

// With padding, every sequence takes the room of the longest.
FlashAttention varlen_of(const Unpacked& parts, const DenseTensor& query_starts,
                         const DenseTensor& key_starts, const Optional& mask,
                         const phi::Scalar& longest_query, const phi::Scalar& longest_key, double scale,
                         bool causal, bool is_padded) {
  auto spans = [&](const DenseTensor& starts, const phi::Scalar& longest) {
    Spans found = Spans::between(starts);
    for (size_t i = 0; is_padded && i < found.starts.size(); ++i) found.starts[i] = i * longest.to<int64_t>();
    return found;
  };
  return {parts.q, parts.k, parts.v, spans(query_starts, longest_query), spans(key_starts, longest_key),
          mask,    scale,   causal};
}

void dense(const Context& context, const DenseTensor& qkv, const Optional& /*fixed_seed_offset*/,
           const Optional& mask, float dropout, bool causal, bool return_softmax, bool is_test,
           const std::string& /*rng_name*/, DenseTensor* out, DenseTensor* /*softmax*/,
           DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  not_simulated((dropout && !is_test) || return_softmax, "dropout and return_softmax");
  Unpacked parts(context, qkv);
  dense_of(parts, mask, causal).forward(context, out, softmax_lse, seed_offset);
}

void dense_grad(const Context& context, const DenseTensor& qkv, const DenseTensor& /*out*/,
                const DenseTensor& /*softmax_lse*/, const DenseTensor& /*seed_offset*/, const Optional& mask,
                const DenseTensor& out_grad, float /*dropout*/, bool causal, DenseTensor* qkv_grad) {
  Unpacked parts(context, qkv);
  backward(context, dense_of(parts, mask, causal), qkv, out_grad, qkv_grad);
}

void varlen(const Context& context, const DenseTensor& qkv, const DenseTensor& query_starts,
            const DenseTensor& key_starts, const Optional& /*fixed_seed_offset*/, const Optional& mask,
            const phi::Scalar& longest_query, const phi::Scalar& longest_key, float scale, float dropout,
            bool causal, bool return_softmax, bool is_test, const std::string& /*rng_name*/, bool is_padded,
            DenseTensor* out, DenseTensor* /*softmax*/, DenseTensor* softmax_lse, DenseTensor* seed_offset) {
  not_simulated((dropout && !is_test) || return_softmax, "dropout and return_softmax");
  Unpacked parts(context, qkv);
  varlen_of(parts, query_starts, key_starts, mask, longest_query, longest_key, scale, causal, is_padded)
      .forward(context, out, softmax_lse, seed_offset);
}

void varlen_grad(const Context& context, const DenseTensor& qkv, const DenseTensor& query_starts,
                 const DenseTensor& key_starts, const DenseTensor& /*out*/,
                 const DenseTensor& /*softmax_lse*/, const DenseTensor& /*seed_offset*/, const Optional& mask,
                 const DenseTensor& out_grad, const phi::Scalar& longest_query,
                 const phi::Scalar& longest_key, float scale, float /*dropout*/, bool causal, bool is_padded,
                 DenseTensor* qkv_grad) {
  Unpacked parts(context, qkv);
  backward(
      context,
      varlen_of(parts, query_starts, key_starts, mask, longest_query, longest_key, scale, causal, is_padded),
      qkv, out_grad, qkv_grad);
}

Extension offer([](C_DeviceInterface&) {
  provide<&dense>("flash_attn_qkvpacked", kUpToFloat32);
  provide<&dense_grad>("flash_attn_qkvpacked_grad", kUpToFloat32);
  provide<&varlen>("flash_attn_varlen_qkvpacked", kUpToFloat32);
  provide<&varlen_grad>("flash_attn_varlen_qkvpacked_grad", kUpToFloat32);
});

}  // namespace sim::packed_attention
