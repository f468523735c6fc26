// Layer norms and group norms of a sum.
#include <random>

#include "attention.h"
#include "matrix.h"
#include "paddle/phi/core/generator.h"

namespace sim::residual_norms {

// Gives each number the mean 0 and the variance 1 of its group.
struct Normalised {
  Normalised(Numbers sums, int64_t groups, const std::function<int64_t(int64_t)>& group_of, double epsilon)
      : numbers(std::move(sums)), means(groups), variances(groups) {
    double count = double(numbers.size()) / groups;
    for (size_t i = 0; i < numbers.size(); ++i) means[group_of(i)] += numbers[i] / count;
    for (size_t i = 0; i < numbers.size(); ++i)
      variances[group_of(i)] += std::pow(numbers[i] -= means[group_of(i)], 2) / count;
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] /= std::sqrt(variances[group_of(i)] + epsilon);
  }

  static Normalised by_rows(const Numbers& sums, int64_t width, double epsilon) {
    return {sums, int64_t(width ? sums.size() / width : 0), [=](int64_t i) { return i / width; }, epsilon};
  }

  Numbers affine(const Optional& scale, const Optional& shift, int64_t width,
                 const std::string& activation = "none") const {
    Numbers results = numbers, factors = read(scale, width, 1), terms = read(shift, width, 0);
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = activate(activation, results[i] * factors[i % width] + terms[i % width]);
    return results;
  }

  Numbers numbers, means, variances;
};

// The terms are repeated as often as it takes.
Numbers plus(Numbers sums, const Numbers& terms) {
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += terms.at(i % terms.size());
  return sums;
}

void skip_layer_norm(const Context& context, const DenseTensor& x, const DenseTensor& y,
                     const DenseTensor& scale, const DenseTensor& shift, float epsilon,
                     int /*begin_norm_axis*/, DenseTensor* out) {
  int64_t width = last_length(x);
  write_like(context, out, x,
             Normalised::by_rows(plus(read(x), read(y)), width, epsilon).affine(scale, shift, width));
}

void embeddings_layer_norm(const Context& context, const std::vector<const DenseTensor*>& ids,
                           const std::vector<const DenseTensor*>& tables, const DenseTensor& shift,
                           const DenseTensor& scale, float epsilon, DenseTensor* out) {
  Matrix sums(ids.at(0)->numel(), last_length(*tables.at(0)));
  for (size_t at = 0; at < ids.size(); ++at) {
    Matrix table(*tables.at(at));
    Numbers rows = read(*ids[at]);
    for (int64_t token = 0; token < sums.rows; ++token) {
      require(0 <= rows.at(token) && rows[token] < table.rows, "ids that lie inside their table");
      add_scaled(&sums.at(token, 0), 1, &table.at(rows[token], 0), sums.columns);
    }
  }
  write(context, out, {ids[0]->dims()[0], ids[0]->dims()[1], sums.columns}, tables[0]->dtype(),
        Normalised::by_rows(sums.numbers, sums.columns, epsilon).affine(scale, shift, sums.columns));
}

void add_group_norm(const Context& context, const DenseTensor& x, const Optional& residual,
                    const Optional& scale, const Optional& shift, double epsilon, int groups,
                    const std::string& layout, const std::string& activation, DenseTensor* out,
                    DenseTensor* sums_out, DenseTensor* means_out, DenseTensor* variances_out) {
  not_simulated(layout != "NHWC", "channels that come first");
  int64_t batch = x.dims()[0], channels = last_length(x), image = batch ? x.numel() / batch : 0;
  Numbers sums = given(residual) ? plus(read(x), read(*residual)) : read(x);
  auto group_of = [&](int64_t i) { return i / image * groups + i % channels / (channels / groups); };
  Normalised normal(sums, batch * groups, group_of, epsilon);
  write_like(context, out, x, normal.affine(scale, shift, channels, activation == "silu" ? "swish" : "none"));
  if (given(residual)) write_like(context, sums_out, x, sums);
  write(context, means_out, {batch, groups}, DataType::FLOAT32, normal.means);
  write(context, variances_out, {batch, groups}, DataType::FLOAT32, normal.variances);
}

// What an element that is kept is multiplied by.
double gain(double rate, bool is_test, const std::string& mode) {
  if (mode == "upscale_in_train") return is_test || rate == 1 ? 1 : 1 / (1 - rate);
  return is_test ? 1 - rate : 1;
}

Numbers dropped_sums(const DenseTensor& x, const DenseTensor& residual, const Optional& bias,
                     const Numbers& mask, double factor) {
  Numbers sums = dequantise(x, {}, bias);
  for (size_t i = 0; i < sums.size(); ++i) sums[i] *= mask.at(i) * factor;
  return plus(sums, read(residual));
}

void dropout_layer_norm(const Context& context, const DenseTensor& x, const DenseTensor& residual,
                        const Optional& bias, const Optional& scale, const Optional& shift, float rate,
                        bool is_test, bool has_seed, int seed, const std::string& mode, float epsilon,
                        DenseTensor* out, DenseTensor* sums_out, DenseTensor* mask_out,
                        DenseTensor* means_out, DenseTensor* variances_out) {
  Numbers mask(x.numel(), 1);
  if (!is_test && rate) {
    std::mt19937_64 engine(has_seed ? seed : context.GetGenerator()->Random64());
    for (double& kept : mask) kept = std::uniform_real_distribution<>()(engine) >= rate;
  }
  int64_t width = last_length(x);
  Numbers sums = dropped_sums(x, residual, bias, mask, gain(rate, is_test, mode));
  Normalised normal = Normalised::by_rows(sums, width, epsilon);
  write_like(context, out, x, normal.affine(scale, shift, width));
  write_like(context, sums_out, x, sums);
  write(context, mask_out, x.dims(), DataType::UINT8, mask);
  write(context, means_out, {leading_size(x)}, statistics_dtype(x.dtype()), normal.means);
  write(context, variances_out, {leading_size(x)}, statistics_dtype(x.dtype()), normal.variances);
}

void dropout_layer_norm_grad(const Context& context, const DenseTensor& x, const DenseTensor& residual,
                             const Optional& bias, const Optional& scale, const Optional& shift,
                             const DenseTensor& means, const DenseTensor& variances, const DenseTensor& sums,
                             const DenseTensor& kept, const DenseTensor& out_grad, float rate, bool is_test,
                             bool /*has_seed*/, int /*seed*/, const std::string& mode, float epsilon,
                             DenseTensor* x_grad, DenseTensor* residual_grad, DenseTensor* bias_grad,
                             DenseTensor* scale_grad, DenseTensor* shift_grad) {
  Matrix upstream(out_grad), normal(sums), of_sums = upstream, of_scale = upstream;
  int64_t width = upstream.columns;
  Numbers factors = read(scale, width, 1), centres = read(means), spreads = read(variances),
          mask = read(kept);
  for (int64_t row = 0; row < upstream.rows; ++row) {
    double inverse = 1 / std::sqrt(spreads.at(row) + epsilon), level = 0, along_row = 0;
    for (int64_t i = 0; i < width; ++i) {
      normal.at(row, i) = (normal.at(row, i) - centres.at(row)) * inverse;
      of_scale.at(row, i) *= normal.at(row, i);
      level += upstream.at(row, i) * factors[i] / width,
          along_row += of_scale.at(row, i) * factors[i] / width;
    }
    for (int64_t i = 0; i < width; ++i)
      of_sums.at(row, i) =
          inverse * (upstream.at(row, i) * factors[i] - level - normal.at(row, i) * along_row);
  }
  Matrix of_x = of_sums;
  double factor = gain(rate, is_test, mode);
  for (size_t i = 0; i < of_x.numbers.size(); ++i) of_x.numbers[i] *= (is_test ? 1 : mask.at(i)) * factor;
  write_like(context, x_grad, out_grad, of_x.numbers);
  write_like(context, residual_grad, out_grad, of_sums.numbers);
  if (bias) write_like(context, bias_grad, *bias, of_x.column_sums());
  if (scale) write_like(context, scale_grad, *scale, of_scale.column_sums());
  if (shift) write_like(context, shift_grad, *shift, upstream.column_sums());
}

Extension offer([](C_DeviceInterface&) {
  provide<&skip_layer_norm>("skip_layernorm", kUpToFloat32);
  provide<&embeddings_layer_norm>("fused_embedding_eltwise_layernorm", kUpToFloat32);
  if (kHasLargeModelOperators) provide<&add_group_norm>("add_group_norm_silu", kHalves);
  provide<&dropout_layer_norm>("fused_bias_dropout_residual_layer_norm", kUpToFloat32);
  provide<&dropout_layer_norm_grad>("fused_bias_dropout_residual_layer_norm_grad", kUpToFloat32);
});

}  // namespace sim::residual_norms
