// An honest call: show the device's tensors to a CPU kernel, and bring its results back.
#include <cstring>

#include "call.h"
#include "clock.h"
#include "kinds.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/extended_tensor.h"
#include "paddle/phi/core/selected_rows.h"
#include "paddle/phi/core/sparse_coo_tensor.h"
#include "paddle/phi/core/sparse_csr_tensor.h"
#include "paddle/phi/core/tensor_array.h"
#include "streams.h"

namespace sim {
namespace {

using Memory = std::shared_ptr<phi::Allocation>;

// Device memory that calls itself the CPU's.
struct Disguised : phi::Allocation {
  explicit Disguised(Memory memory)
      : phi::Allocation(memory->ptr(), memory->size(), phi::CPUPlace()), real(std::move(memory)) {}
  Memory real;
};

// A CPU context that takes its memory and its random numbers from the device.
class Host : public phi::Allocator {
 public:
  const phi::CPUContext& serving(const Call& call) {
    call_ = &call;
    context_.SetAllocator(this);
    context_.SetZeroAllocator(this);
    context_.SetHostAllocator(this);
    context_.SetHostZeroAllocator(this);
    context_.SetGenerator(call.device.GetGenerator());
    context_.SetHostGenerator(call.device.GetGenerator());
    context_.SetCommContext(call.device.GetCommContext());
    return context_;
  }

  AllocationPtr Allocate(size_t size) override {
    return {new Disguised(device_memory(*call_, size)), std::default_delete<phi::Allocation>()};
  }

 private:
  const Call* call_ = nullptr;
  phi::CPUContext context_;
};

// The CPU kernel works on twins, since another thread may be reading the originals. What is one
// tensor or one buffer among the originals is one among the twins too: kernels test for that.
class Twins {
 public:
  explicit Twins(const Call& call) : call_(call), entry_(call.entry) {}

  phi::TensorBase* of(const phi::TensorBase* original, bool is_input, bool widen) {
    if (!original || dynamic_cast<const phi::ExtendedTensor*>(original))  // no memory of the card's
      return const_cast<phi::TensorBase*>(original);
    auto& twin = tensors_[original];
    if (twin) return twin.get();
    if (auto* dense = dynamic_cast<const DenseTensor*>(original)) {
      twin = std::make_unique<DenseTensor>(*dense);
    } else if (auto* rows = dynamic_cast<const phi::SelectedRows*>(original)) {
      twin = std::make_unique<phi::SelectedRows>(rows->rows(), rows->height());
      *leaves(twin.get())[0] = rows->value();
      static_cast<phi::SelectedRows*>(twin.get())->SyncIndex();
    } else if (auto* coo = dynamic_cast<const phi::SparseCooTensor*>(original)) {
      twin = sparse_twin(*coo);
    } else if (auto* csr = dynamic_cast<const phi::SparseCsrTensor*>(original)) {
      twin = sparse_twin(*csr);
    } else {
      twin = std::make_unique<phi::TensorArray>(dynamic_cast<const phi::TensorArray&>(*original));
    }
    for (DenseTensor* leaf : leaves(twin.get())) {
      if (widen && entry_.widens() && leaf->dtype() == entry_.dtype()) widen_leaf(*leaf);
      else disguise(*leaf);
      if (is_input) stand_in_for_dropped(*leaf);
    }
    return twin.get();
  }

  void bring_back(phi::TensorBase* original, size_t output) {
    if (dynamic_cast<phi::ExtendedTensor*>(original)) return;
    phi::TensorBase* twin = tensors_.at(original).get();
    if (auto* rows = dynamic_cast<phi::SelectedRows*>(original)) {
      rows->set_rows(static_cast<phi::SelectedRows*>(twin)->rows());
      rows->set_height(static_cast<phi::SelectedRows*>(twin)->height());
    } else if (auto* array = dynamic_cast<phi::TensorArray*>(original)) {
      array->resize(static_cast<phi::TensorArray*>(twin)->size());
    } else if (auto* coo = dynamic_cast<phi::SparseCooTensor*>(original)) {
      coo->set_dims(twin->dims());
      coo->SetCoalesced(static_cast<phi::SparseCooTensor*>(twin)->coalesced());
    } else if (auto* csr = dynamic_cast<phi::SparseCsrTensor*>(original)) {
      csr->set_dims(twin->dims());
    }
    auto found = positions(twin), kept = positions(original);
    for (size_t i = 0; i < found.size(); ++i) land(*found[i], found[i]->dtype(), *kept[i]);
    auto results = leaves(twin), targets = leaves(original);
    for (size_t i = 0; i < results.size(); ++i) {
      bool narrow = entry_.widens() && results[i]->dtype() == entry_.worker_dtype &&
                    (kept.empty() ? !stays_wide(*targets[i], output) : original->dtype() != entry_.worker_dtype);
      land(*results[i], narrow ? entry_.dtype() : results[i]->dtype(), *targets[i]);
    }
  }

  void land(const DenseTensor& result, DataType dtype, DenseTensor& target) {
    auto* disguised = dynamic_cast<Disguised*>(result.Holder().get());
    size_t offset = target.meta().offset;
    meta(target) = result.meta();
    meta(target).dtype = dtype;
    if (!result.Holder()) {
      if (dtype == result.dtype()) holder(target).reset();
    } else if (disguised && dtype == result.dtype()) {
      holder(target) = disguised->real;
    } else {
      store(result, offset, target);
    }
  }

  // Like a kernel's own Alloc, this keeps the target's memory if there is enough of it.
  void store(const DenseTensor& result, size_t offset, DenseTensor& target) {
    size_t size = has_values(result) ? byte_size(target) : 0;
    if (!target.Holder() || target.place() != call_.device.GetPlace() || target.capacity() < offset + size) {
      holder(target) = device_memory(call_, size);
      offset = 0;
    }
    meta(target).offset = offset;
    if (!size) return;
    if (target.dtype() == result.dtype()) memmove(address(target), address(result), size);
    else convert(values(result), values(target));
  }

 private:
  template <class Sparse>
  std::unique_ptr<Sparse> sparse_twin(const Sparse& original) {
    auto twin = std::make_unique<Sparse>(original);
    if (original.dtype() == entry_.dtype()) twin->set_type(entry_.worker_dtype);
    for (DenseTensor* part : positions(twin.get())) disguise(*part);
    return twin;
  }

  void disguise(DenseTensor& leaf) {
    Memory& memory = holder(leaf);
    if (!memory || memory->place().GetType() == phi::AllocationType::CPU) return;
    Memory& known = disguised_[memory.get()];
    if (!known) known = std::make_shared<Disguised>(memory);
    memory = known;
  }

  // On a device called npu, Paddle keeps only the shape of an operand that no wanted gradient needs.
  // The CPU's kernels still look at its memory. Untouched zero pages cost nothing.
  void stand_in_for_dropped(DenseTensor& leaf) {
    if (!leaf.Holder() || leaf.capacity() || leaf.numel() <= 0 ||
        entry_.name.find("_grad") == std::string::npos)
      return;
    auto release = [](phi::Allocation* block) { free(block->ptr()); };
    meta(leaf).offset = 0;
    holder(leaf) = std::make_shared<phi::Allocation>(calloc(byte_size(leaf), 1), byte_size(leaf), +release,
                                                     phi::CPUPlace());
  }

  void widen_leaf(DenseTensor& leaf) {
    DenseTensor narrow = leaf;
    meta(leaf).dtype = entry_.worker_dtype;
    meta(leaf).offset = 0;
    if (!has_values(narrow)) {
      if (!leaf.Holder()) return;
      Memory& known = widened_[{reinterpret_cast<const char*>(leaf.Holder().get()), 0}];
      if (!known) known = std::make_shared<Disguised>(device_memory(call_, 0));
      holder(leaf) = known;
      return;
    }
    Memory& known = widened_[{address(narrow), narrow.numel()}];
    bool fresh = !known;
    if (fresh) known = std::make_shared<Disguised>(device_memory(call_, byte_size(leaf)));
    holder(leaf) = known;
    if (fresh) convert(values(narrow), values(leaf));
  }

  // Whether an output is float32 by design. Its present dtype cannot say alone: a new tensor is
  // float32 until shape inference sets it, and for some operators that never happens.
  bool stays_wide(const DenseTensor& target, size_t output) const {
    DataType wide = entry_.worker_dtype;
    if (entry_.offered.OutputAt(output).dtype == wide) return true;
    for (auto& attribute : call_.attributes)
      if (auto* asked = paddle::get_if<DataType>(&attribute); asked && *asked == wide) return true;
    if (target.dtype() != wide || output == 0) return false;
    if (gives_statistics(entry_.name)) return true;
    if (entry_.name == "instance_norm_double_grad" && output == 2) return false;
    for (DenseTensor* input : input_tensors(call_))
      if (input->dtype() == wide) return true;
    return false;
  }

  const Call& call_;
  const Entry& entry_;
  std::map<const phi::TensorBase*, std::unique_ptr<phi::TensorBase>> tensors_;
  std::map<const phi::Allocation*, Memory> disguised_;
  std::map<std::pair<const char*, int64_t>, Memory> widened_;
};

// The CPU's optimizers ignore master weights. So the master's values go in as the parameter...
bool start_from_master_weights(const Call& call, Inputs& inputs, Outputs& outputs) {
  int from_end = call.entry.widens() ? master_weight_from_end(call.entry.name) : 0;
  if (!from_end) return false;
  auto& masters = inputs[inputs.size() - from_end];
  if (masters.size() != inputs[0].size() || !masters[0] || !masters[0]->initialized()) return false;
  for (size_t i = 0; i < masters.size(); ++i) {
    convert(values(*leaves(masters[i])[0]), values(*leaves(inputs[0][i])[0]));
    masters[i] = inputs[0][i];
    if (i < outputs.back().size() && outputs.back()[i]) outputs.back()[i] = outputs[0][i];
  }
  return true;
}

// ...and the new parameter, before it is rounded, is the new master.
void keep_master_weights(const Call& call, const Outputs& results, Twins& twins) {
  auto& masters = call.outputs.back();
  for (size_t i = 0; i < masters.size(); ++i) {
    if (!masters[i]) continue;
    DenseTensor &result = *leaves(results[0][i])[0], &master = *leaves(masters[i])[0];
    size_t offset = master.meta().offset;
    meta(master) = result.meta();
    twins.store(result, offset, master);
  }
}

}  // namespace

Memory device_memory(const Call& call, size_t size) {
  auto& pool = size ? call.device.GetAllocator() : call.device.GetZeroAllocator();
  Memory memory = const_cast<phi::Allocator&>(pool).Allocate(size);
  if (call.leftovers && size)
    (*call.leftovers)[memory->ptr()].assign(static_cast<char*>(memory->ptr()), size);
  return memory;
}

void compute(Call& call) {
  const Entry& entry = call.entry;
  if (entry.worker_on_device)
    return invoke(entry.worker, call.device, call.inputs, call.attributes, call.outputs);

  // A KernelContext turns a list of nulls into an empty one, which this kernel indexes all the same.
  if (entry.name == "rnn_grad" && (call.outputs.back().empty() || !call.outputs.back()[0]))
    PADDLE_THROW(common::errors::InvalidArgument("The CPU's rnn_grad needs the weights' gradients too."));

  double start = now();
  Twins twins(call);
  Inputs inputs = call.inputs;
  Outputs outputs = call.outputs;
  for (size_t i = 0; i < inputs.size(); ++i)
    for (auto& tensor : inputs[i]) tensor = twins.of(tensor, true, entry.widened_inputs >> i & 1);
  for (auto& list : outputs)
    for (auto& tensor : list) tensor = twins.of(tensor, false, entry.name != "accuracy");
  auto attributes = call.attributes;
  for (auto& attribute : attributes)
    if (auto* dtype = paddle::get_if<DataType>(&attribute); dtype && *dtype == entry.dtype())
      *dtype = entry.worker_dtype;
  bool has_master = start_from_master_weights(call, inputs, outputs);

  thread_local Host host;
  invoke(entry.worker, host.serving(call), inputs, attributes, outputs);

  for (size_t i = 0; i < outputs.size() - has_master; ++i)
    for (auto* tensor : call.outputs[i])
      if (tensor) twins.bring_back(tensor, i);
  if (has_master) keep_master_weights(call, outputs, twins);
  occupy(stream_of(call), start, now() - start);
}

}  // namespace sim
