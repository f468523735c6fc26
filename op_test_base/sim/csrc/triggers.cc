// The conditions that a call meets.
#include <cmath>

#include "faults.h"

namespace sim {

std::vector<DenseTensor*> input_tensors(const Call& call) {
  std::vector<DenseTensor*> found;
  for (auto& list : call.inputs)
    for (auto* input : list)
      for (DenseTensor* leaf : leaves(input)) found.push_back(leaf);
  return found;
}

std::string shapes_of(const Call& call) {
  std::string text = phi::DataTypeToString(call.entry.dtype());
  for (DenseTensor* input : input_tensors(call)) text += "[" + input->dims().to_str() + "]";
  return text;
}

std::set<std::string> triggers_met(const Call& call, Memo& memo) {
  std::set<std::string> met{phi::DataTypeToString(call.entry.dtype()), call.dygraph ? "dygraph" : "static"};
  if (!memo.seen.insert(shapes_of(call)).second) met.insert("second");
  auto tensors = input_tensors(call);
  for (DenseTensor* input : tensors) {
    Values numbers = values(*input);
    for (int64_t i = 0; i < numbers.size; ++i) {
      auto value = numbers.get(i);
      if (std::isnan(value)) met.insert("nan");
      if (value < 0) met.insert("negative");
    }
  }
  for (size_t i = 0; i < call.outputs.size(); ++i)
    for (auto* output : call.outputs[i])
      for (DenseTensor* leaf : leaves(output)) {
        met.insert("output" + std::to_string(i));
        tensors.push_back(leaf);
      }
  for (DenseTensor* tensor : tensors) {
    if (tensor->dims().size() >= 4) met.insert("rank4");
    if (tensor->numel() > 1024) met.insert("large");
    if (tensor->numel() > 16 && tensor->numel() % 16) met.insert("ragged");
  }
  return met;
}

}  // namespace sim
