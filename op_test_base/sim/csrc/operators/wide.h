// Provided kernels that are made of Paddle's own, run in float64.
#pragma once

#include "provide.h"

namespace sim::wide {

inline DenseTensor zeros(const Context& context, const phi::DDim& dims) {
  DenseTensor tensor;
  write(context, &tensor, dims, DataType::FLOAT64, Numbers(common::product(dims)));
  return tensor;
}

// Zeros of that shape if it is absent.
inline DenseTensor copy(const Context& context, const DenseTensor* narrow, const phi::DDim& dims) {
  DenseTensor tensor = zeros(context, dims);
  if (narrow && has_values(*narrow)) convert(values(*narrow), values(tensor));
  return tensor;
}

inline DenseTensor copy(const Context& context, const DenseTensor& narrow) {
  return copy(context, &narrow, narrow.dims());
}

inline void run(const char* name, const Context& context, const Inputs& inputs,
                const std::vector<phi::Attribute>& attributes, const Outputs& outputs) {
  phi::KernelKey key{phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT64};
  invoke(phi::KernelFactory::Instance().SelectKernel(name, key), context, inputs, attributes, outputs);
}

}  // namespace sim::wide
