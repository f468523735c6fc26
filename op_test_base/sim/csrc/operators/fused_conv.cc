// fused_conv2d_add_act: the activation of a convolution plus a bias and a residual.
#include "provide.h"

namespace sim {
namespace {

void conv2d_add_act(const Context& context, const DenseTensor& x, const DenseTensor& filter,
                    const DenseTensor& bias, const Optional& residual, const std::vector<int>& strides,
                    const std::vector<int>& paddings, const std::string& padding_algorithm,
                    const std::vector<int>& dilations, int groups, const std::string& layout,
                    const std::string& activation, const std::vector<int>& split_channels,
                    bool /*exhaustive_search*/, int /*workspace_size_MB*/, float /*fuse_alpha*/,
                    DenseTensor* out, std::vector<DenseTensor*> /*outputs*/) {
  not_simulated(!split_channels.empty() || layout == "NHWC", "split channels and NHWC");
  DenseTensor wide_x, wide_filter, product(DataType::FLOAT64);
  write(context, &wide_x, x.dims(), DataType::FLOAT64, read(x));
  write(context, &wide_filter, filter.dims(), DataType::FLOAT64, read(filter));
  product.Resize(out->dims());
  auto& conv2d = phi::KernelFactory::Instance().SelectKernel(
      "conv2d", {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT64});
  invoke(conv2d, context, {{&wide_x}, {&wide_filter}},
         {strides, paddings, padding_algorithm, dilations, groups, layout}, {{&product}});
  int64_t channels = product.dims()[1], area = product.dims()[2] * product.dims()[3];
  Numbers sums = read(product), biases = read(bias, channels, 0), residuals = read(residual, sums.size(), 0);
  for (size_t i = 0; i < sums.size(); ++i)
    sums[i] = activate(activation, sums[i] + biases[i / area % channels] + residuals[i]);
  write(context, out, product.dims(), x.dtype(), sums);
}

Extension offer_fused_conv([](C_DeviceInterface&) {
  provide<&conv2d_add_act>("fused_conv2d_add_act", kUpToFloat32);
});

}  // namespace
}  // namespace sim
