// Batch norm with statistics over all ranks. Paddle has no CPU kernel of it to wrap.
#include <cmath>

#include "callbacks.h"
#include "provide.h"

namespace sim {
namespace {

struct Channels {
  int64_t count, stride = 1;

  Channels(const DenseTensor& x, const std::string& layout) {
    int rank = x.dims().size(), axis = layout.back() == 'C' ? rank - 1 : 1;
    count = x.dims()[axis];
    while (++axis < rank) stride *= x.dims()[axis];
  }

  int64_t of(int64_t index) const { return index / stride % count; }

  template <class Term>
  std::vector<double> sums(int64_t size, Term term) const {
    std::vector<double> totals(count);
    for (int64_t i = 0; i < size; ++i) totals[of(i)] += term(i, of(i));
    return totals;
  }

  // From one rank's sums of `size` terms in all, to the means over every rank.
  std::vector<double> means(std::vector<double> totals, int64_t size) const {
    totals.push_back(size / count);
    if (!add_over_ranks(totals))
      PADDLE_THROW(common::errors::External("sync_batch_norm needs a working communicator of all ranks."));
    for (int64_t c = 0; c < count; ++c) totals[c] /= totals[count];
    return totals;
  }
};

template <class Element>
void fill(const phi::CPUContext& context, DenseTensor* result, const DenseTensor& like, Element element) {
  if (!result) return;
  context.Alloc(&result->Resize(like.dims()), like.dtype());
  Values out = values(*result);
  for (int64_t i = 0; i < out.size; ++i) out.set(i, element(i));
}

void forward(const phi::CPUContext& context, const DenseTensor& x, const DenseTensor& running_mean,
             const DenseTensor& running_variance, const DenseTensor& scale, const DenseTensor& bias, bool is_test,
             float momentum, float epsilon, const std::string& layout, bool use_global_stats,
             bool trainable_statistics, DenseTensor* y, DenseTensor* mean_out, DenseTensor* variance_out,
             DenseTensor* saved_mean, DenseTensor* saved_inverse_deviation, DenseTensor* reserve_space) {
  Channels channels(x, layout);
  Values in = values(x), old_mean = values(running_mean), old_variance = values(running_variance);
  std::vector<double> mean, variance;
  if (use_global_stats || (is_test && !trainable_statistics)) {
    for (int64_t c = 0; c < channels.count; ++c) mean.push_back(old_mean.get(c)), variance.push_back(old_variance.get(c));
    momentum = 1;
  } else {
    mean = channels.means(channels.sums(in.size, [&](auto i, auto) { return in.get(i); }), in.size);
    auto square = [&](auto i, auto c) { return std::pow(in.get(i) - mean[c], 2); };
    variance = channels.means(channels.sums(in.size, square), in.size);
  }
  auto inverse = [&](int64_t c) { return 1 / std::sqrt(variance[c] + epsilon); };
  Values gamma = values(scale), beta = values(bias);
  fill(context, y, x, [&](int64_t i) {
    int64_t c = channels.of(i);
    return (in.get(i) - mean[c]) * inverse(c) * gamma.get(c) + beta.get(c);
  });
  fill(context, saved_mean, scale, [&](int64_t c) { return mean[c]; });
  fill(context, saved_inverse_deviation, scale, inverse);
  fill(context, mean_out, scale, [&](int64_t c) { return momentum * old_mean.get(c) + (1 - momentum) * mean[c]; });
  fill(context, variance_out, scale,
       [&](int64_t c) { return momentum * old_variance.get(c) + (1 - momentum) * variance[c]; });
  if (reserve_space) context.Alloc(&reserve_space->Resize({0}), DataType::UINT8);
}

// The gradients of scale and bias are this rank's share; data parallelism averages them afterwards.
void backward(const phi::CPUContext& context, const DenseTensor& x, const DenseTensor& scale, const DenseTensor&,
              const DenseTensor& saved_mean, const DenseTensor& saved_inverse_deviation,
              const paddle::optional<DenseTensor>&, const DenseTensor& y_grad, float, float,
              const std::string& layout, bool is_test, bool use_global_stats, bool trainable_statistics,
              DenseTensor* x_grad, DenseTensor* scale_grad, DenseTensor* bias_grad) {
  Channels channels(x, layout);
  Values in = values(x), upstream = values(y_grad), gamma = values(scale), mean = values(saved_mean),
         inverse = values(saved_inverse_deviation);
  auto normalized = [&](int64_t i, int64_t c) { return (in.get(i) - mean.get(c)) * inverse.get(c); };
  auto plain = channels.sums(in.size, [&](auto i, auto) { return upstream.get(i); });
  auto weighted = channels.sums(in.size, [&](auto i, auto c) { return upstream.get(i) * normalized(i, c); });
  fill(context, bias_grad, scale, [&](int64_t c) { return plain[c]; });
  fill(context, scale_grad, scale, [&](int64_t c) { return weighted[c]; });
  if (use_global_stats || (is_test && !trainable_statistics)) plain = weighted = std::vector<double>(channels.count);
  else plain = channels.means(plain, in.size), weighted = channels.means(weighted, in.size);
  fill(context, x_grad, x, [&](int64_t i) {
    int64_t c = channels.of(i);
    return gamma.get(c) * inverse.get(c) * (upstream.get(i) - plain[c] - normalized(i, c) * weighted[c]);
  });
}

template <auto function>
void provide_in_floats(const std::string& name) {
  for (DataType dtype : {DataType::FLOAT32, DataType::FLOAT64}) {
    phi::Kernel kernel = kernel_of<function>(dtype);
    // Parameters and statistics are float32 beside half-precision data.
    auto& signature = *kernel.mutable_args_def();
    bool is_forward = name == "sync_batch_norm";
    for (size_t i = 1; i < 5; ++i) signature.input_defs()[i].dtype = DataType::UNDEFINED;
    for (size_t i = 1; i < (is_forward ? 5 : 3); ++i) signature.output_defs()[i].dtype = DataType::UNDEFINED;
    provide(name, dtype, kernel);
  }
}

Extension kernels([](C_DeviceInterface&) {
  provide_in_floats<&forward>("sync_batch_norm");
  provide_in_floats<&backward>("sync_batch_norm_grad");
});

}  // namespace
}  // namespace sim
