// In float64, Paddle's kernel reads a list of variances from memory that it never wrote, so no two runs agree.
#include "provide.h"

namespace sim {
namespace {

using BoxCoder = void (*)(const Context&, const DenseTensor&, const Optional&, const DenseTensor&, const std::string&,
                          bool, int, const std::vector<float>&, DenseTensor*);
BoxCoder paddles_own;

// Gives it the list as a tensor, which it reads rightly.
void box_coder(const Context& context, const DenseTensor& priors, const Optional& variances, const DenseTensor& targets,
               const std::string& code_type, bool normalized, int axis, const std::vector<float>& listed,
               DenseTensor* out) {
  if (given(variances) || listed.size() != 4 || !priors.numel())
    return paddles_own(context, priors, variances, targets, code_type, normalized, axis, listed, out);
  Numbers repeated(priors.numel());
  for (size_t i = 0; i < repeated.size(); ++i) repeated[i] = listed[i % 4];
  DenseTensor each;
  write_like(context, &each, priors, repeated);
  paddles_own(context, priors, each, targets, code_type, normalized, axis, {}, out);
}

Extension offer_box_coder([](C_DeviceInterface&) {
  auto on_cpu = [](DataType dtype) {
    phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype);
    return phi::KernelFactory::Instance().SelectKernel("box_coder", key);
  };
  paddles_own = on_cpu(DataType::FLOAT64).GetVariadicKernelFn<BoxCoder>();
  provide("box_coder", DataType::FLOAT32, on_cpu(DataType::FLOAT32));
  provide<&box_coder>("box_coder", {DataType::FLOAT64});
});

}  // namespace
}  // namespace sim
