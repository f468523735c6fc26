// A kernel of the simulated NPU, and one call of it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "paddle/phi/core/attribute.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "values.h"

struct C_Stream_st;

namespace sim {

using phi::DenseTensor;

// One kernel in one dtype, and the kernel of Paddle's that does its work.
struct Entry {
  std::string name;
  phi::KernelKey key;
  phi::Kernel offered;
  phi::Kernel worker;
  DataType worker_dtype;
  bool worker_on_device = false;  // Paddle's own kernel for plugins, which takes the device's context
  unsigned widened_inputs = ~0u;  // a bit for each input that may be converted to worker_dtype
  bool touches_no_values = false;

  DataType dtype() const { return key.dtype(); }
  bool widens() const { return worker_dtype != dtype(); }
};

// An argument is a list of tensors; an absent one is a list of one null.
using Inputs = std::vector<std::vector<const phi::TensorBase*>>;
using Outputs = std::vector<std::vector<phi::TensorBase*>>;

struct Call {
  const Entry& entry;
  const phi::DeviceContext& device;
  bool dygraph;
  Inputs inputs;
  std::vector<phi::Attribute> attributes;
  Outputs outputs;
  // When set, it is given what each block of device memory held before the kernel took it.
  std::map<const void*, std::string>* leftovers = nullptr;
};

// entry.cc: the two ways by which Paddle calls a kernel.
phi::Kernel callable(const Entry& entry);
void invoke(const phi::Kernel& kernel, const phi::DeviceContext& context, const Inputs& inputs,
            const std::vector<phi::Attribute>& attributes, const Outputs& outputs);

// launch.cc: run a call in the order of its stream.
void launch(Call& call);
C_Stream_st* stream_of(const Call& call);

// control.cc: run a call with whatever faults, noise and tracing are set.
void dispatch(Call& call);

// compute.cc: run a call honestly.
void compute(Call& call);
std::shared_ptr<phi::Allocation> device_memory(const Call& call, size_t size);

// registry.cc
void register_kernels();
const std::map<std::string, std::vector<const Entry*>>& entries();
void set_registered(const std::string& name, bool registered);
// Offer a kernel that the CPU lacks, from an Extension. It takes a CPUContext and is wrapped like the rest.
void provide(const std::string& name, DataType dtype, const phi::Kernel& kernel);

// tensors.cc
bool is_list(std::type_index argument);
bool is_optional(std::type_index argument);
std::vector<DenseTensor*> leaves(const phi::TensorBase* tensor);     // what holds its values
std::vector<DenseTensor*> positions(const phi::TensorBase* tensor);  // of a sparse tensor's values
std::vector<DenseTensor*> input_tensors(const Call& call);
std::vector<DenseTensor*> output_tensors(const Call& call);
std::shared_ptr<phi::Allocation>& holder(DenseTensor& tensor);
phi::DenseTensorMeta& meta(DenseTensor& tensor);
size_t byte_size(const DenseTensor& tensor);
bool has_values(const DenseTensor& tensor);  // some elements, and memory for all of them
char* address(const DenseTensor& tensor);
Values values(const DenseTensor& tensor);  // empty unless has_values

}  // namespace sim
