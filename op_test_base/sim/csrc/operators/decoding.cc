// Attention that keeps the keys and values of earlier tokens in a cache, whole or in pages.
#include "attention.h"

namespace sim {
namespace {

// Each row of the projection holds a token's query heads, then its key heads, then its value heads.
class Decoder {
 public:
  // Where the cache keeps a head's vector of the token at a position, counted in vectors.
  using Slot = std::function<int64_t(int64_t key_head, int64_t position)>;

  Decoder(Numbers projection, int64_t width, int64_t key_heads, int64_t size, Values key_cache,
          Values value_cache)
      : projection_(std::move(projection)),
        width_(width),
        heads_(width / size - 2 * key_heads),
        key_heads_(key_heads),
        size_(size),
        caches_{key_cache, value_cache},
        results_(projection_.size() / width * heads_ * size) {}

  // `count` tokens from row `first` on follow the `past` tokens that the cache holds of their sequence.
  void step(int64_t sequence, int64_t first, int64_t count, int64_t past, const Slot& slot,
            const AttentionMask& mask) {
    require(first >= 0 && past >= 0 && (first + count) * width_ <= projection_.size(),
            "a row for each token");
    double* rows = projection_.data() + first * width_;
    for (int64_t index = 0; index < heads_; ++index) {
      int64_t key_head = key_head_of(index, heads_, key_heads_);
      Numbers history[2];
      for (int part : {0, 1}) {
        Tokens fresh{rows + (heads_ + part * key_heads_ + key_head) * size_, count, width_, size_};
        for (int64_t position = 0; position < past + count; ++position) {
          int64_t start = slot(key_head, position) * size_;
          require(start >= 0 && start + size_ <= caches_[part].size, "a place in the cache for each token");
          for (int64_t i = 0; i < size_; ++i) {
            if (position >= past) caches_[part].set(start + i, fresh[position - past][i]);
            history[part].push_back(caches_[part].get(start + i));
          }
        }
      }
      Head head{{rows + index * size_, count, width_, size_},
                {history[0].data(), past + count, size_, size_},
                {history[1].data(), past + count, size_, size_},
                1 / std::sqrt(size_),
                true,
                mask,
                sequence,
                index};
      for (int64_t query = 0; query < count; ++query)
        head.attend(query, &results_[((first + query) * heads_ + index) * size_]);
    }
  }

  void finish(const Context& context, DenseTensor* out, DataType dtype) const {
    write(context, out, {int64_t(projection_.size()) / width_, heads_ * size_}, dtype, results_);
  }

 private:
  Numbers projection_;
  int64_t width_, heads_, key_heads_, size_;
  Values caches_[2];
  Numbers results_;
};

void hand_through(const DenseTensor& input, DenseTensor* out) {
  if (out && out != &input) *out = input;
}

// One new token for each sequence. The cache is [2, batch, key heads, positions, size].
void masked_multihead_attention(const Context& context, const DenseTensor& x, const DenseTensor& cache,
                                const Optional& bias, const Optional& terms, const Optional& cum_offsets,
                                const Optional& sequence_lengths, const Optional& rotary_tensor,
                                const Optional& beam_cache_offset, const Optional& qkv_out_scale,
                                const Optional& out_shift, const Optional& out_smooth, int /*seq_len*/,
                                int /*rotary_emb_dims*/, bool /*use_neox_rotary_style*/,
                                const std::string& compute_dtype, float out_scale, int /*quant_round_type*/,
                                float /*quant_max_bound*/, float /*quant_min_bound*/, DenseTensor* out,
                                DenseTensor* cache_out, DenseTensor* /*beam_cache_offset_out*/) {
  not_simulated(given(cum_offsets) || given(rotary_tensor) || given(beam_cache_offset),
                "offsets, rotation and beams");
  not_simulated(given(out_shift) || given(out_smooth) || out_scale > 0, "quantised results");
  require(given(sequence_lengths) || given(terms), "sequence_lengths or src_mask");
  int64_t batch = x.dims()[0], key_heads = cache.dims()[2], positions = cache.dims()[3];
  Values keys = values(cache);
  keys.size /= 2;
  Decoder decoder(dequantise(x, qkv_out_scale, bias), last_length(x), key_heads, last_length(cache), keys,
                  {keys.data + byte_size(cache) / 2, keys.size, keys.dtype});
  Numbers pasts = read(sequence_lengths, batch, given(terms) ? last_length(*terms) - 1 : 0);
  AttentionMask mask(terms);
  for (int64_t sequence = 0; sequence < batch; ++sequence) {
    require(pasts[sequence] < positions, "room in the cache");
    auto slot = [&](int64_t head, int64_t position) {
      return (sequence * key_heads + head) * positions + position;
    };
    if (pasts[sequence] >= 0) decoder.step(sequence, sequence, 1, pasts[sequence], slot, mask);
  }
  decoder.finish(context, out, dequantised_dtype(x, compute_dtype));
  hand_through(cache, cache_out);
}

// A prompt or a new token for each sequence. A cache is [blocks, key heads, block size, size].
void block_multihead_attention(
    const Context& context, const DenseTensor& qkv, const DenseTensor& key_cache,
    const DenseTensor& value_cache, const DenseTensor& seq_lens_encoder, const DenseTensor& seq_lens_decoder,
    const DenseTensor& seq_lens_this_time, const DenseTensor& /*padding_offsets*/,
    const DenseTensor& /*cum_offsets*/, const DenseTensor& cu_seqlens_q, const DenseTensor& /*cu_seqlens_k*/,
    const DenseTensor& block_tables, const Optional& pre_key_cache, const Optional& /*pre_value_cache*/,
    const Optional& rope_emb, const Optional& mask, const Optional& tgt_mask,
    const Optional& cache_k_quant_scales, const Optional& /*cache_v_quant_scales*/,
    const Optional& /*cache_k_dequant_scales*/, const Optional& /*cache_v_dequant_scales*/,
    const Optional& qkv_out_scale, const Optional& qkv_bias, const Optional& out_shift,
    const Optional& out_smooth, const Optional& /*max_enc_len_this_time*/,
    const Optional& /*max_dec_len_this_time*/, int /*max_seq_len*/, int block_size, bool /*use_neox_style*/,
    bool /*dynamic_cachekv_quant*/, int /*quant_round_type*/, float /*quant_max_bound*/,
    float /*quant_min_bound*/, float out_scale, const std::string& compute_dtype, float /*rope_theta*/,
    DenseTensor* out, DenseTensor* qkv_out, DenseTensor* key_cache_out, DenseTensor* value_cache_out) {
  not_simulated(given(pre_key_cache) || given(rope_emb) || given(mask) || given(tgt_mask),
                "pre-caches, rotation and masks");
  not_simulated(given(cache_k_quant_scales) || given(out_shift) || given(out_smooth) || out_scale > 0,
                "quantised caches and results");
  require(block_size == key_cache.dims()[2], "caches in blocks of block_size");
  int64_t key_heads = key_cache.dims()[1], blocks_per_sequence = last_length(block_tables);
  Decoder decoder(dequantise(qkv, qkv_out_scale, qkv_bias), last_length(qkv), key_heads,
                  last_length(key_cache), values(key_cache), values(value_cache));
  Numbers prompts = read(seq_lens_encoder), pasts = read(seq_lens_decoder), counts = read(seq_lens_this_time),
          starts = read(cu_seqlens_q), blocks = read(block_tables);
  for (size_t sequence = 0; sequence < counts.size(); ++sequence) {
    auto slot = [&](int64_t head, int64_t position) {
      require(position / block_size < blocks_per_sequence, "enough blocks for each sequence");
      int64_t block = blocks.at(sequence * blocks_per_sequence + position / block_size);
      return (block * key_heads + head) * block_size + position % block_size;
    };
    if (counts[sequence] > 0)
      decoder.step(sequence, starts.at(sequence), counts[sequence],
                   prompts.at(sequence) ? 0 : pasts.at(sequence), slot, AttentionMask(paddle::none));
  }
  decoder.finish(context, out, dequantised_dtype(qkv, compute_dtype));
  hand_through(qkv, qkv_out);
  hand_through(key_cache, key_cache_out);
  hand_through(value_cache, value_cache_out);
}

void blha_get_max_len(const Context& context, const DenseTensor& encoder_lengths,
                      const DenseTensor& decoder_lengths, const DenseTensor& batch, DenseTensor* encoder_most,
                      DenseTensor* decoder_most) {
  for (auto [tensor, out] :
       {std::pair(&encoder_lengths, encoder_most), std::pair(&decoder_lengths, decoder_most)}) {
    Numbers lengths = read(*tensor);
    double most = 0;
    for (int64_t sequence = 0; sequence < batch.dims().at(0); ++sequence)
      most = std::max(most, lengths.at(sequence));
    write(context, out, {1}, DataType::INT32, {most});
  }
}

Extension offer_decoding([](C_DeviceInterface&) {
  provide<&masked_multihead_attention>("masked_multihead_attention", kDequantised);
  provide<&block_multihead_attention>("block_multihead_attention", kDequantised);
  provide<&blha_get_max_len>("blha_get_max_len", {DataType::INT32, DataType::INT64});
});

}  // namespace
}  // namespace sim
