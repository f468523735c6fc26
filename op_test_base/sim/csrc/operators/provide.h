// Kernels that Paddle lacks on the CPU. They are written like its own, for any dtype, and compute in float64.
#pragma once

#include <cmath>

#include "call.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/kernel_registry.h"
#include "plugin.h"

namespace sim {

using Context = phi::CPUContext;
using Optional = paddle::optional<DenseTensor>;
using Numbers = std::vector<double>;
using DataTypes = std::vector<DataType>;

inline const DataTypes kHalves{DataType::FLOAT16, DataType::BFLOAT16};
inline const DataTypes kUpToFloat32{DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT32};
inline const DataTypes kFloats{DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT32, DataType::FLOAT64};
// int32 is the result of a quantised product.
inline const DataTypes kDequantised{DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT32,
                                    DataType::INT32};

// Many operators of large models came after Paddle 3.0, or changed their arguments since. The simulator has
// them as they are in 3.3, which this header marks.
#if __has_include("paddle/phi/kernels/legacy/gpu/batched_gemm.h")
constexpr bool kHasLargeModelOperators = true;
#else
constexpr bool kHasLargeModelOperators = false;
#endif

// The registration that PD_REGISTER_KERNEL would give it.
template <auto function>
phi::Kernel kernel_of(DataType dtype) {
  phi::Kernel kernel(phi::KernelImpl<decltype(function), function>::Compute,
                     reinterpret_cast<void*>(function));
  phi::KernelArgsParseFunctor<decltype(function)>::Parse(
      {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype}, kernel.mutable_args_def());
  return kernel;
}

template <auto function>
void provide(const std::string& name, const DataTypes& dtypes) {
  for (DataType dtype : dtypes) provide(name, dtype, kernel_of<function>(dtype));
}

// provide.cc
bool given(const Optional& tensor);
Numbers read(const DenseTensor& tensor);
Numbers read(const Optional& tensor, int64_t size, double otherwise);  // of that size, or else an error
// Does nothing if the output is not asked for.
void write(const Context& context, DenseTensor* out, const phi::DDim& dims, DataType dtype,
           const Numbers& numbers);
void write_like(const Context& context, DenseTensor* out, const DenseTensor& like, const Numbers& numbers);
void append(Numbers& numbers, const Numbers& more);
int64_t last_length(const DenseTensor& tensor);
int64_t leading_size(const DenseTensor& tensor);  // the product of all other lengths
DataType statistics_dtype(DataType dtype);        // float32 for the half types
// x times the scales plus the bias, both along the last axis.
Numbers dequantise(const DenseTensor& x, const Optional& scales, const Optional& bias);
DataType dequantised_dtype(const DenseTensor& x, const std::string& compute_dtype);
double activate(const std::string& activation, double x);
void require(bool holds, const char* what);
void not_simulated(bool asked_for, const char* what);

}  // namespace sim
