// Reaching inside Paddle's tensors.
#include "call.h"
#include "paddle/phi/core/sparse_coo_tensor.h"
#include "paddle/phi/core/sparse_csr_tensor.h"
#include "paddle/phi/core/tensor_utils.h"

namespace sim {

bool is_list(std::type_index argument) { return strstr(argument.name(), "vector"); }

bool is_optional(std::type_index argument) { return strstr(argument.name(), "optional"); }

std::vector<DenseTensor*> leaves(const phi::TensorBase* constant) {
  auto* tensor = const_cast<phi::TensorBase*>(constant);
  if (auto* dense = dynamic_cast<DenseTensor*>(tensor)) return {dense};
  if (auto* rows = dynamic_cast<phi::SelectedRows*>(tensor)) return {rows->mutable_value()};
  if (auto* coo = dynamic_cast<phi::SparseCooTensor*>(tensor)) return {coo->mutable_values()};
  if (auto* csr = dynamic_cast<phi::SparseCsrTensor*>(tensor)) return {csr->mutable_values()};
  std::vector<DenseTensor*> found;
  if (auto* array = dynamic_cast<phi::TensorArray*>(tensor))
    for (auto& item : *array) found.push_back(&item);
  return found;
}

std::vector<DenseTensor*> positions(const phi::TensorBase* constant) {
  auto* tensor = const_cast<phi::TensorBase*>(constant);
  if (auto* coo = dynamic_cast<phi::SparseCooTensor*>(tensor)) return {coo->mutable_indices()};
  if (auto* csr = dynamic_cast<phi::SparseCsrTensor*>(tensor)) return {csr->mutable_crows(), csr->mutable_cols()};
  return {};
}

template <class Arguments>
static std::vector<DenseTensor*> all_leaves(const Arguments& arguments) {
  std::vector<DenseTensor*> found;
  for (auto& list : arguments)
    for (auto* tensor : list)
      for (DenseTensor* leaf : leaves(tensor)) found.push_back(leaf);
  return found;
}

std::vector<DenseTensor*> input_tensors(const Call& call) { return all_leaves(call.inputs); }

std::vector<DenseTensor*> output_tensors(const Call& call) { return all_leaves(call.outputs); }

std::shared_ptr<phi::Allocation>& holder(DenseTensor& tensor) {
  return const_cast<std::shared_ptr<phi::Allocation>&>(tensor.Holder());
}

phi::DenseTensorMeta& meta(DenseTensor& tensor) { return *phi::DenseTensorUtils::GetMutableMeta(&tensor); }

size_t byte_size(const DenseTensor& tensor) {
  return std::max<int64_t>(tensor.numel(), 0) * phi::SizeOf(tensor.dtype());
}

bool has_values(const DenseTensor& tensor) {
  return tensor.initialized() && tensor.numel() > 0 &&
         tensor.capacity() >= tensor.meta().offset + byte_size(tensor);
}

char* address(const DenseTensor& tensor) {
  return static_cast<char*>(tensor.Holder()->ptr()) + tensor.meta().offset;
}

Values values(const DenseTensor& tensor) {
  DataType dtype = real_part(tensor.dtype());
  if (!has_values(tensor)) return {nullptr, 0, dtype};
  return {address(tensor), tensor.numel() * (dtype == tensor.dtype() ? 1 : 2), dtype};
}

}  // namespace sim
