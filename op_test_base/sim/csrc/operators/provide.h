// Offer a function, written like one of Paddle's CPU kernels, as a kernel of the device.
#pragma once

#include "call.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/kernel_registry.h"
#include "plugin.h"

namespace sim {

// The registration that PD_REGISTER_KERNEL would give it.
template <auto function>
phi::Kernel kernel_of(DataType dtype) {
  phi::Kernel kernel(phi::KernelImpl<decltype(function), function>::Compute, reinterpret_cast<void*>(function));
  phi::KernelArgsParseFunctor<decltype(function)>::Parse({phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype},
                                                        kernel.mutable_args_def());
  return kernel;
}

}  // namespace sim
