// fused_bias_residual_layernorm. The CPU's own kernel needs AVX-512, and crashes without it.
#include <cmath>

#include "call.h"
#include "paddle/phi/core/kernel_context.h"
#include "plugin.h"

namespace sim {
namespace {

void fused_layer_norm(phi::KernelContext* context) {
  auto input = [&](int index) -> const float* {
    auto tensor = context->OptionalInputAt<DenseTensor>(index);
    return tensor && has_values(*tensor) ? tensor->data<float>() : nullptr;
  };
  auto& x = context->InputAt<DenseTensor>(0);
  int axis = context->AttrAt<int>(2);
  auto flat = common::flatten_to_2d(x.dims(), axis < 0 ? axis + x.dims().size() : axis);
  auto output = [&](int index, const phi::DDim& dims) -> float* {
    auto* tensor = context->MutableOutputAt<DenseTensor>(index);
    if (!tensor) return nullptr;
    return static_cast<float*>(
        context->GetDeviceContext<phi::DeviceContext>().Alloc(&tensor->Resize(dims), DataType::FLOAT32));
  };
  if (context->AttrAt<float>(3) > 0)
    PADDLE_THROW(common::errors::Unimplemented("The simulated NPU does not quantize in this kernel."));
  const float *terms = input(0), *bias = input(1), *residual = input(2), *weight = input(3),
              *shift = input(4);
  double epsilon = context->AttrAt<float>(0), alpha = context->AttrAt<float>(1);
  int64_t rows = flat[0], width = flat[1];
  float *out = output(0, x.dims()), *residual_out = output(1, x.dims());
  float *means = output(2, {rows}), *variances = output(3, {rows});

  std::vector<double> sums(width);
  for (int64_t row = 0; row < rows; ++row) {
    double mean = 0, variance = 0;
    for (int64_t i = 0, at = row * width; i < width; ++i, ++at) {
      sums[i] = terms[at] + (residual ? alpha * residual[at] : 0) + (bias ? bias[i] : 0);
      mean += sums[i] / width;
    }
    for (double sum : sums) variance += (sum - mean) * (sum - mean) / width;
    for (int64_t i = 0, at = row * width; i < width; ++i, ++at) {
      double normal = (sums[i] - mean) / std::sqrt(variance + epsilon);
      out[at] = weight || shift ? normal * (weight ? weight[i] : 1) + (shift ? shift[i] : 0) : sums[i];
      if (residual_out) residual_out[at] = sums[i];
    }
    if (means) means[row] = mean;
    if (variances) variances[row] = variance;
  }
}

Extension offer_fused_layer_norm([](C_DeviceInterface&) {
  const std::string name = "fused_bias_residual_layernorm";
  auto& factory = phi::KernelFactory::Instance();
  if (!factory.kernels().count(name)) return;
  auto& own = factory.SelectKernel(name, {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT32});
  if (!own.IsValid()) return;
  // The function pointer only marks it as an ordinary kernel: workers are called through the functor.
  phi::Kernel kernel(fused_layer_norm, own.GetVariadicKernelFn<void*>());
  *kernel.mutable_args_def() = own.args_def();
  provide(name, DataType::FLOAT32, kernel);
});

}  // namespace
}  // namespace sim
