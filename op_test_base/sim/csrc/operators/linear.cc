// Matrix products that are fused with a bias, an activation, a norm or the dequantisation of their weights.
#include "matrix.h"

namespace sim {
namespace {

void gemm_epilogue(const Context& context, const DenseTensor& x, const DenseTensor& y,
                   const DenseTensor& bias, bool trans_x, bool trans_y, const std::string& activation,
                   DenseTensor* out, DenseTensor* /*reserve_space*/) {
  Matrix product = Matrix(x).transposed(trans_x) * Matrix(y).transposed(trans_y);
  auto dims =
      trans_x ? phi::DDim{product.rows, product.columns} : with_last_length(x.dims(), product.columns);
  write(context, out, dims, x.dtype(), product.with_bias(bias, activation));
}

void gemm_epilogue_grad(const Context& context, const DenseTensor& x, const DenseTensor& y,
                        const Optional& /*reserve_space*/, const DenseTensor& out_grad, bool trans_x,
                        bool trans_y, const std::string& activation, DenseTensor* x_grad, DenseTensor* y_grad,
                        DenseTensor* bias_grad) {
  not_simulated(activation != "none", "the gradient of an activation");
  Matrix upstream(out_grad);
  write_like(context, x_grad, x, (upstream * Matrix(y).transposed(!trans_y)).transposed(trans_x).numbers);
  write_like(context, y_grad, y, (Matrix(x).transposed(!trans_x) * upstream).transposed(trans_y).numbers);
  write(context, bias_grad, {upstream.columns}, x.dtype(), upstream.column_sums());
}

void linear_param_grad_add(const Context& context, const DenseTensor& x, const DenseTensor& out_grad,
                           const Optional& weight_total, const Optional& bias_total, bool multi_precision,
                           bool has_bias, DenseTensor* weight_out, DenseTensor* bias_out) {
  DataType dtype = multi_precision ? statistics_dtype(out_grad.dtype()) : out_grad.dtype();
  // Callers count on a total being updated where it is.
  auto accumulate = [&](Numbers terms, const phi::DDim& dims, const Optional& total, DenseTensor* out) {
    Numbers before = read(total, terms.size(), 0);
    for (size_t i = 0; i < terms.size(); ++i) terms[i] += before[i];
    if (out && given(total) && total->dtype() == dtype) *out = *total;
    write(context, out, dims, dtype, terms);
  };
  Matrix upstream(out_grad);
  accumulate((Matrix(x).transposed() * upstream).numbers, {last_length(x), upstream.columns}, weight_total,
             weight_out);
  if (has_bias) accumulate(upstream.column_sums(), {upstream.columns}, bias_total, bias_out);
}

// The layer norm of activation(x w + bias) + y.
void fc_elementwise_layernorm(const Context& context, const DenseTensor& x, const DenseTensor& w,
                              const DenseTensor& y, const Optional& bias, const Optional& scale,
                              const Optional& shift, int row_axes, const std::string& activation,
                              float epsilon, int begin_norm_axis, DenseTensor* out, DenseTensor* mean_out,
                              DenseTensor* variance_out) {
  DenseTensor flat = x;
  Matrix product = Matrix(flat.Resize(common::flatten_to_2d(x.dims(), row_axes))) * Matrix(w);
  not_simulated(begin_norm_axis != row_axes, "a norm over other axes than the product's columns");
  int64_t width = product.columns;
  Numbers sums = product.with_bias(bias, activation), terms = read(y, sums.size(), 0),
          scales = read(scale, width, 1), shifts = read(shift, width, 0), means(product.rows),
          variances(product.rows);
  for (size_t i = 0; i < sums.size(); ++i) means[i / width] += (sums[i] += terms[i]) / width;
  for (size_t i = 0; i < sums.size(); ++i)
    variances[i / width] += std::pow(sums[i] -= means[i / width], 2) / width;
  for (size_t i = 0; i < sums.size(); ++i)
    sums[i] = sums[i] / std::sqrt(variances[i / width] + epsilon) * scales[i % width] + shifts[i % width];
  write(context, out, y.dims(), x.dtype(), sums);
  write(context, mean_out, {product.rows}, x.dtype(), means);
  write(context, variance_out, {product.rows}, x.dtype(), variances);
}

// The weights as [inputs, outputs], from the layout in which Paddle's weight_quantize packs them for arch 75
// and up.
Matrix unpack_weights(const DenseTensor& packed, const DenseTensor& scale, const std::string& weight_dtype,
                      int arch, int group_size) {
  not_simulated(arch < 75, "the layout of arch 70");
  int bits = weight_dtype == "int4" ? 4 : 8, per_byte = 8 / bits, per_word = 32 / bits,
      interleaved = 16 / bits;
  Matrix weights(packed.dims()[1], packed.dims()[0] * per_byte);
  require(weights.rows % 64 == 0 && weights.columns % interleaved == 0, "weights in whole tiles");
  Numbers scales = read(scale);
  for (int64_t at = 0; at < weights.numbers.size(); ++at) {
    int stored = uint8_t(address(packed)[at / per_byte]) >> at % per_byte * bits & ((1 << bits) - 1);
    // Tiles of 64 rows take turns among neighbouring columns.
    int64_t tile = at / 64, tiles_per_column = weights.rows / 64;
    int64_t column = tile / interleaved / tiles_per_column * interleaved + tile % interleaved;
    // Four words hold a run of rows: word w has the rows 2w, 2w + 8 and so on, and then the row after each.
    int64_t place = at % per_word, word = at / per_word % 4, run = at % 64 / (4 * per_word) * (4 * per_word);
    int64_t row = tile / interleaved % tiles_per_column * 64 + run + 2 * word + 8 * (place % (per_word / 2)) +
                  place / (per_word / 2);
    int64_t group = group_size > 0 ? row / group_size : 0;
    weights.at(row, column) = (stored - (1 << (bits - 1))) * scales.at(group * weights.columns + column);
  }
  return weights;
}

void weight_only_linear(const Context& context, const DenseTensor& x, const DenseTensor& weight,
                        const Optional& bias, const DenseTensor& scale, const std::string& weight_dtype,
                        int arch, int group_size, DenseTensor* out) {
  Matrix product = Matrix(x) * unpack_weights(weight, scale, weight_dtype, arch, group_size);
  write(context, out, with_last_length(x.dims(), product.columns), x.dtype(), product.with_bias(bias));
}

void weight_only_linear_grad(const Context& context, const DenseTensor& x, const DenseTensor& weight,
                             const Optional& /*bias*/, const DenseTensor& scale, const DenseTensor& out_grad,
                             const std::string& weight_dtype, int arch, int group_size, DenseTensor* x_grad) {
  Matrix weights = unpack_weights(weight, scale, weight_dtype, arch, group_size);
  write_like(context, x_grad, x, (Matrix(out_grad) * weights.transposed()).numbers);
}

void weight_dequantize(const Context& context, const DenseTensor& weight, const DenseTensor& scale,
                       const std::string& algo, int group_size, DenseTensor* out) {
  require(algo == "weight_only_int8" || algo == "weight_only_int4", "weights in int8 or int4");
  Matrix weights = unpack_weights(weight, scale, algo.substr(algo.size() - 4), 80, group_size);
  write(context, out, {weights.rows, weights.columns}, scale.dtype(), weights.numbers);
}

// A gated activation multiplies the second half of each row by the activation of the first.
void bias_act(const Context& context, const DenseTensor& x, const Optional& bias,
              const Optional& dequant_scales, const Optional& shift, const Optional& smooth,
              const std::string& method, const std::string& compute_dtype, float quant_scale,
              int /*quant_round_type*/, float /*quant_max_bound*/, float /*quant_min_bound*/,
              DenseTensor* out) {
  not_simulated(given(shift) || given(smooth) || quant_scale > 0, "quantised results");
  bool gated = method == "swiglu" || method == "geglu";
  std::string activation = method == "swiglu" ? "swish" : method == "geglu" ? "gelu" : method;
  int64_t width = last_length(x), kept = gated ? width / 2 : width;
  Numbers sums = dequantise(x, dequant_scales, bias), results;
  for (size_t start = 0; start < sums.size(); start += width)
    for (size_t i = start; i < start + kept; ++i)
      results.push_back(activate(activation, sums[i]) * (gated ? sums[i + kept] : 1));
  write(context, out, with_last_length(x.dims(), kept), dequantised_dtype(x, compute_dtype), results);
}

Extension offer_linear([](C_DeviceInterface&) {
  provide<&gemm_epilogue>("fused_gemm_epilogue", kFloats);
  provide<&gemm_epilogue_grad>("fused_gemm_epilogue_grad", kFloats);
  provide<&linear_param_grad_add>("fused_linear_param_grad_add", kFloats);
  provide<&fc_elementwise_layernorm>("fused_fc_elementwise_layernorm", kUpToFloat32);
  provide<&weight_only_linear>("weight_only_linear", kHalves);
  provide<&weight_only_linear_grad>("weight_only_linear_grad", kHalves);
  if (kHasLargeModelOperators) provide<&weight_dequantize>("weight_dequantize", kHalves);
  provide<&bias_act>("fused_bias_act", kDequantised);
});

}  // namespace
}  // namespace sim
