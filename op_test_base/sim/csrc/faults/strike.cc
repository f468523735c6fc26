// What faults have in common.
#include <cmath>
#include <cstring>

#include "faults.h"
#include "paddle/phi/core/sparse_coo_tensor.h"
#include "paddle/phi/core/sparse_csr_tensor.h"

namespace sim {

std::map<std::string, Fault>& faults() {
  static std::map<std::string, Fault> table;
  return table;
}

std::vector<DenseTensor*> Strike::results() const {
  std::vector<DenseTensor*> found;
  for (size_t i = 0; i < call.outputs.size(); ++i)
    for (auto* output : call.outputs[i])
      for (DenseTensor* leaf : leaves(output))
        if (has_values(*leaf) && (only_output < 0 || size_t(only_output) == i)) found.push_back(leaf);
  return found;
}

DenseTensor* Strike::stand_in(const phi::TensorBase*& input) {
  if (auto held = leaves(input); held.empty() || !has_values(*held[0])) return nullptr;
  if (auto* dense = dynamic_cast<const DenseTensor*>(input)) input = &copies.emplace_back(*dense);
  else if (auto* coo = dynamic_cast<const phi::SparseCooTensor*>(input))
    input = sparse_copies.emplace_back(new phi::SparseCooTensor(*coo)).get();
  else if (auto* csr = dynamic_cast<const phi::SparseCsrTensor*>(input))
    input = sparse_copies.emplace_back(new phi::SparseCsrTensor(*csr)).get();
  else return nullptr;
  return leaves(input)[0];
}

Values Strike::substitute(size_t input, size_t item) {
  if (input >= call.inputs.size() || item >= call.inputs[input].size()) return {};
  DenseTensor* own = stand_in(call.inputs[input][item]);
  if (!own) return {};
  DenseTensor& copy = *own = copy_of(*own, call);
  // A view's elements lie all over its buffer.
  Values all = values(copy);
  if (!copy.meta().is_contiguous()) all.size = copy.capacity() / phi::SizeOf(all.dtype);
  return all;
}

DenseTensor copy_of(const DenseTensor& tensor, const Call& call) {
  DenseTensor copy = tensor;
  size_t size = tensor.meta().is_contiguous() ? byte_size(tensor) : tensor.capacity() - tensor.meta().offset;
  if (tensor.place() == call.device.GetPlace()) holder(copy) = device_memory(call, size);
  else holder(copy) = const_cast<phi::Allocator&>(call.device.GetHostAllocator()).Allocate(size);
  meta(copy).offset = 0;
  memcpy(address(copy), address(tensor), size);
  return copy;
}

Values::Number spoiled(Values::Number value, DataType dtype) {
  if (!std::isfinite(value)) return 1;
  // An index stays inside its range.
  if (!is_floating(dtype)) return value > 0 ? value - 1 : value + 1;
  return value > 0 ? value / 2 - 1 : value / 2 + 1;
}

uint64_t scramble(uint64_t bits) {
  for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15 + 1;
  return bits ^ bits >> 29;
}

int last_operand(const Call& call) {
  for (int input = call.inputs.size() - 1; input >= 0; --input)
    for (auto* tensor : call.inputs[input])
      for (DenseTensor* leaf : leaves(tensor))
        if (is_floating(leaf->dtype()) || leaf->dtype() == call.entry.dtype()) return input;
  return -1;
}

std::deque<DenseTensor> compute_aside(const Call& call, const Inputs& inputs) {
  std::deque<DenseTensor> results;
  Call aside{call.entry, call.device, call.dygraph, inputs, call.attributes, call.outputs};
  for (auto& list : aside.outputs)
    for (auto*& output : list) {
      if (!output) continue;
      DenseTensor& result = results.emplace_back(dynamic_cast<DenseTensor&>(*output));
      result.clear();
      output = &result;
    }
  compute(aside);
  return results;
}

}  // namespace sim
