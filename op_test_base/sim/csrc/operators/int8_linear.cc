// Linear layers that quantise their activations to int8.
#include "matrix.h"

namespace sim::int8_linear {

// A column of x that has an outlier is multiplied as it is. The rest of each row becomes 255 levels.
void llm_int8(const Context& context, const DenseTensor& x, const DenseTensor& weight, const Optional& bias,
              const DenseTensor& weight_scale, float threshold, DenseTensor* out) {
  Matrix inputs(x), weights = Matrix(weight).transposed();
  Numbers scales = read(weight_scale), ranges(inputs.rows);
  std::vector<bool> has_outlier(inputs.columns);
  for (size_t i = 0; i < inputs.numbers.size(); ++i) {
    double size = std::fabs(inputs.numbers[i]);
    if (size > threshold) has_outlier[i % inputs.columns] = true;
    else ranges[i / inputs.columns] = std::max(ranges[i / inputs.columns], size);
  }
  for (size_t i = 0; i < inputs.numbers.size(); ++i)
    if (double step = ranges[i / inputs.columns] / 127; step && !has_outlier[i % inputs.columns])
      inputs.numbers[i] = std::round(inputs.numbers[i] / step) * step;
  for (size_t i = 0; i < weights.numbers.size(); ++i) weights.numbers[i] *= scales.at(i % weights.columns);
  write(context, out, with_last_length(x.dims(), weights.columns), x.dtype(),
        (inputs * weights).with_bias(bias));
}

// The scales are the inverses of the largest values.
void quant_linear(const Context& context, const DenseTensor& x, const DenseTensor& weight,
                  const Optional& bias, int row_axes, const std::string& activation, bool has_padding,
                  float input_scale, const std::vector<float>& weight_scales, int round_type, float top,
                  float bottom, DenseTensor* out) {
  not_simulated(has_padding, "padded weights");
  require(weight.dtype() == DataType::INT8, "weights in int8");
  DenseTensor flat = x;
  Matrix levels(flat.Resize(common::flatten_to_2d(x.dims(), row_axes)));
  for (double& level : levels.numbers) {
    level *= double(top) * input_scale;
    level = std::clamp<double>(round_type ? std::round(level) : std::nearbyint(level), bottom, top);
  }
  Matrix product = levels * Matrix(weight);
  for (size_t i = 0; i < product.numbers.size(); ++i)
    product.numbers[i] /= double(top) * top * input_scale * weight_scales.at(i % product.columns);
  write(context, out, with_last_length(common::slice_ddim(x.dims(), 0, row_axes + 1), product.columns),
        x.dtype(), product.with_bias(bias, activation));
}

void scale_channels(const Context& context, const DenseTensor& x, const DenseTensor& scales,
                    DenseTensor* out) {
  write_like(context, out, x, dequantise(x, scales, {}));
}

Extension offer([](C_DeviceInterface&) {
  provide<&llm_int8>("llm_int8_linear", kHalves);
  provide<&quant_linear>("quant_linear", kUpToFloat32);
  provide<&scale_channels>("apply_per_channel_scale", kHalves);
});

}  // namespace sim::int8_linear
