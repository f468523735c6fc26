// The layers of click-through models: batch_fc, rank_attention and fused_seqpool_cvm.
#include "provide.h"

namespace sim {
namespace recommenders {

// Calls `term` with the places of an input, a weight and the result that their product adds to.
template <class Term>
void each_product(const DenseTensor& x, const DenseTensor& weight, Term term) {
  int64_t rows = x.dims()[1], inner = x.dims()[2], columns = weight.dims()[2];
  for (int64_t row = 0; row < x.dims()[0] * rows; ++row)
    for (int64_t k = 0; k < inner; ++k)
      for (int64_t column = 0; column < columns; ++column)
        term(row * inner + k, (row / rows * inner + k) * columns + column, row * columns + column);
}

void batch_fc(const Context& context, const DenseTensor& x, const DenseTensor& weight, const DenseTensor& bias,
              DenseTensor* out) {
  int64_t slots = x.dims()[0], rows = x.dims()[1], columns = weight.dims()[2];
  Numbers in = read(x), weights = read(weight), biases = read(bias), sums(slots * rows * columns);
  each_product(x, weight, [&](int64_t i, int64_t w, int64_t o) { sums[o] += in[i] * weights[w]; });
  for (size_t o = 0; o < sums.size(); ++o) sums[o] += biases[o / (rows * columns) * columns + o % columns];
  write(context, out, {slots, rows, columns}, x.dtype(), sums);
}

void batch_fc_grad(const Context& context, const DenseTensor& x, const DenseTensor& weight, const DenseTensor& bias,
                   const DenseTensor& out_grad, DenseTensor* x_grad, DenseTensor* weight_grad,
                   DenseTensor* bias_grad) {
  int64_t rows = x.dims()[1], columns = weight.dims()[2];
  Numbers in = read(x), weights = read(weight), upstream = read(out_grad);
  Numbers of_x(in.size()), of_weight(weights.size()), of_bias(bias.numel());
  each_product(x, weight, [&](int64_t i, int64_t w, int64_t o) {
    of_x[i] += upstream[o] * weights[w];
    of_weight[w] += upstream[o] * in[i];
  });
  for (size_t o = 0; o < upstream.size(); ++o) of_bias[o / (rows * columns) * columns + o % columns] += upstream[o];
  write_like(context, x_grad, x, of_x);
  write_like(context, weight_grad, weight, of_weight);
  write(context, bias_grad, bias.dims(), x.dtype(), of_bias);
}

// A row of `offsets` has the item's rank, from 1, and then a rank and a row for each of its peers.
void rank_attention(const Context& context, const DenseTensor& x, const DenseTensor& offsets,
                    const DenseTensor& parameter, int ranks, int max_size, DenseTensor* input_help, DenseTensor* out,
                    DenseTensor* item_ranks) {
  int64_t items = x.dims()[0], width = x.dims()[1], columns = parameter.dims()[1];
  int64_t held = std::max<int64_t>(items, max_size);
  require(offsets.numel() == items * (2 * ranks + 1) && parameter.dims()[0] == ranks * ranks * width,
          "a pair of offsets for each rank, and a block of parameters for each pair of ranks");
  Numbers in = read(x), table = read(offsets), weights = read(parameter);
  Numbers gathered(held * ranks * width), own_ranks(held, -1), sums(items * columns);
  for (int64_t item = 0; item < items; ++item) {
    const double* row = &table[item * (2 * ranks + 1)];
    own_ranks[item] = row[0];
    for (int64_t slot = 0; slot < ranks; ++slot) {
      int64_t own = row[0] - 1, theirs = row[2 * slot + 1] - 1, peer = row[2 * slot + 2];
      for (int64_t k = 0; k < width && own >= 0 && theirs >= 0; ++k) {
        double feature = gathered[(item * ranks + slot) * width + k] = in.at(peer * width + k);
        for (int64_t column = 0; column < columns; ++column)
          sums[item * columns + column] += feature * weights.at(((own * ranks + theirs) * width + k) * columns + column);
      }
    }
  }
  write(context, input_help, {held, ranks * width}, x.dtype(), gathered);
  write(context, out, {items, columns}, x.dtype(), sums);
  write(context, item_ranks, {held, 1}, x.dtype(), own_ranks);
}

// Like the GPU's, it takes the peer in slot k to have rank k + 1.
void rank_attention_grad(const Context& context, const DenseTensor& x, const DenseTensor& /*offsets*/,
                         const DenseTensor& parameter, const DenseTensor& input_help, const DenseTensor& item_ranks,
                         const DenseTensor& out_grad, int ranks, int /*max_size*/, DenseTensor* parameter_grad) {
  int64_t block = ranks * x.dims()[1], columns = parameter.dims()[1];
  Numbers gathered = read(input_help), own_ranks = read(item_ranks), upstream = read(out_grad);
  Numbers sums(parameter.numel());
  for (int64_t item = 0; item < x.dims()[0]; ++item)
    for (int64_t own = 0; own < ranks; ++own)
      for (int64_t i = 0; i < block * columns && own_ranks.at(item) == own + 1; ++i)
        sums[own * block * columns + i] += gathered.at(item * block + i / columns) * upstream.at(item * columns + i % columns);
  write(context, parameter_grad, parameter.dims(), out_grad.dtype(), sums);
}

// Without offsets, each row is a sequence.
std::vector<size_t> starts_of(const DenseTensor& x) {
  if (!x.lod().empty()) return x.lod()[0];
  std::vector<size_t> starts;
  for (int64_t row = 0; row <= x.dims()[0]; ++row) starts.push_back(row);
  return starts;
}

void pool(const Context& context, const std::vector<const DenseTensor*>& slots, const DenseTensor& /*counts*/,
          const std::string& /*pool_type*/, float pad_value, bool use_cvm, int cvm_offset,
          std::vector<DenseTensor*> outs) {
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    auto starts = starts_of(*slots[slot]);
    int64_t width = last_length(*slots[slot]), batch = starts.size() - 1, dropped = use_cvm ? 0 : cvm_offset;
    Numbers in = read(*slots[slot]), result;
    for (int64_t item = 0; item < batch; ++item) {
      Numbers sums(width, pad_value);
      for (size_t i = starts[item] * width; i < starts[item + 1] * width; ++i) sums[i % width] += in[i];
      if (use_cvm) sums[0] = std::log(sums[0] + 1), sums[1] = std::log(sums[1] + 1) - sums[0];
      result.insert(result.end(), sums.begin() + dropped, sums.end());
    }
    write(context, outs[slot], {batch, width - dropped}, slots[slot]->dtype(), result);
  }
}

// In place of a gradient, the first columns get the counts of shows and clicks.
void pool_grad(const Context& context, const std::vector<const DenseTensor*>& slots, const DenseTensor& counts,
               const std::vector<const DenseTensor*>& out_grads, const std::string& /*pool_type*/,
               float /*pad_value*/, bool use_cvm, int cvm_offset, std::vector<DenseTensor*> slot_grads,
               DenseTensor* /*counts_grad*/) {
  Numbers shown = read(counts);
  for (size_t slot = 0; slot < slot_grads.size(); ++slot) {
    auto starts = starts_of(*slots[slot]);
    int64_t width = last_length(*slots[slot]), dropped = use_cvm ? 0 : cvm_offset;
    Numbers upstream = read(*out_grads[slot]), result(slots[slot]->numel());
    for (size_t item = 0; item + 1 < starts.size(); ++item)
      for (size_t i = starts[item] * width; i < starts[item + 1] * width; ++i)
        result[i] = i % width < cvm_offset ? shown.at(item * cvm_offset + i % width)
                                           : upstream.at(item * (width - dropped) + i % width - dropped);
    write(context, slot_grads[slot], slots[slot]->dims(), counts.dtype(), result);
  }
}

Extension offer([](C_DeviceInterface&) {
  provide<&batch_fc>("batch_fc", kFloats);
  provide<&batch_fc_grad>("batch_fc_grad", kFloats);
  provide<&rank_attention>("rank_attention", kFloats);
  provide<&rank_attention_grad>("rank_attention_grad", kFloats);
  provide<&pool>("fused_seqpool_cvm", kUpToFloat32);
  provide<&pool_grad>("fused_seqpool_cvm_grad", kUpToFloat32);
});

}  // namespace recommenders
}  // namespace sim
