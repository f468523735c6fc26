// Which kernels the device offers, and which of Paddle's kernels does the work of each.
#include <deque>
#include <set>

#include "call.h"
#include "kinds.h"
#include "paddle/phi/core/custom_kernel.h"
#include "plugin.h"

namespace sim {
namespace {

using phi::Backend;
using phi::DataLayout;
using Workers = std::map<DataType, const phi::Kernel*>;

// Dtypes that public plugins register and the CPU lacks, other than the half-precision ones.
const struct {
  const char* name;
  DataType dtype, through;
  unsigned inputs;
} kWidened[] = {
    {"accuracy", DataType::INT32, DataType::FLOAT64, 1},
    {"accuracy", DataType::INT64, DataType::FLOAT64, 1},
    {"embedding", DataType::INT32, DataType::FLOAT64, ~1u},
    {"embedding_grad", DataType::INT32, DataType::FLOAT64, ~1u},
    {"expand_as", DataType::INT8, DataType::INT32, ~0u},
    {"expand_as", DataType::UINT8, DataType::INT32, ~0u},
    {"max", DataType::BOOL, DataType::INT32, ~0u},
    {"max_grad", DataType::BOOL, DataType::INT32, ~0u},
    {"max_raw", DataType::BOOL, DataType::INT32, ~0u},
    {"multiply", DataType::INT8, DataType::INT32, ~0u},
    {"multiply_raw", DataType::INT8, DataType::INT32, ~0u},
};

// Never destroyed: Paddle's registry points into them until the process ends.
auto& storage = *new std::deque<Entry>;
auto& by_name = *new std::map<std::string, std::vector<const Entry*>>;
auto& provided = *new phi::KernelNameMap;

Backend device_backend() {
  return Backend(size_t(Backend::NUM_BACKENDS) +
                 phi::CustomRegisteredDeviceMap::Instance().GetOrRegisterGlobalDeviceTypeId("npu"));
}

// The user's choice, as settings.py spells it out: `*`, or items `name`, `?name` and `?name:dtype:dtype...`.
// A `?` marks a line of a file, which may list kernels that this Paddle lacks.
class Selection {
 public:
  Selection() {
    for (auto& item : split(environment("NPU_SIM_SELECTION"), ',')) {
      auto words = split(item.substr(item[0] == '?'), ':');
      wanted_[words[0]].insert(words.begin() + 1, words.end());
      if (item[0] != '?' && item != "*" && !phi::KernelFactory::Instance().kernels().count(item) &&
          !provided.count(item))
        refuse("NPU_SIM_KERNELS names " + item + ", but Paddle has no such kernel");
    }
  }

  bool has(const std::string& name, DataType dtype) const {
    auto dtypes = wanted_.find(wanted_.count("*") ? "*" : name);
    return dtypes != wanted_.end() &&
           (dtypes->second.empty() || dtypes->second.count(phi::DataTypeToString(dtype)));
  }

 private:
  std::map<std::string, std::set<std::string>> wanted_;  // no dtypes stands for all
};

bool takes_plain_tensors(const phi::Kernel& kernel, bool or_others) {
  if (kernel.GetKernelRegisteredType() != phi::KernelRegisteredType::FUNCTION) return false;
  auto plain = [&](const phi::TensorArgDef& argument) {
    std::string type = argument.type_index.name();
    for (auto* known : {"DenseTensor", "SelectedRows", "TensorArray", "TensorBase"})
      if (type.find(known) != std::string::npos) return true;
    return or_others;
  };
  auto& signature = kernel.args_def();
  return std::all_of(signature.input_defs().begin(), signature.input_defs().end(), plain) &&
         std::all_of(signature.output_defs().begin(), signature.output_defs().end(), plain);
}

Workers workers_in(const phi::KernelKeyMap& kernels, Backend backend, DataLayout layout,
                   bool or_others = false) {
  Workers found;
  for (auto& [key, kernel] : kernels)
    if (key.backend() == backend && key.layout() == layout && takes_plain_tensors(kernel, or_others))
      found[key.dtype()] = &kernel;
  return found;
}

// The registration is the model's, with its dtype and its backend changed to the entry's.
void add(Entry draft, const phi::Kernel& model, DataType model_dtype) {
  Entry& entry = storage.emplace_back(std::move(draft));
  entry.offered = callable(entry);
  entry.touches_no_values = touches_no_values(entry.name);
  entry.offered.get_kerneltype_forvar_fn_ = model.get_kerneltype_forvar_fn_;
  auto& signature = *entry.offered.mutable_args_def() = model.args_def();
  auto adopt = [&](phi::TensorArgDef& argument) {
    if (argument.backend == (entry.worker_on_device ? Backend::CUSTOM : Backend::CPU))
      argument.backend = entry.key.backend();
    if (argument.dtype == model_dtype) argument.dtype = entry.dtype();
  };
  for (auto& input : signature.input_defs()) adopt(input);
  for (auto& output : signature.output_defs()) adopt(output);
  by_name[entry.name].push_back(&entry);
  phi::CustomKernelMap::Instance().RegisterCustomKernel(entry.name, entry.key, entry.offered);
}

void offer_device_kernels(const std::string& name, const phi::KernelKeyMap& kernels,
                          const Selection& selection) {
  auto layout = name == "as_strided" ? DataLayout::STRIDED : DataLayout::ALL_LAYOUT;
  Workers workers = workers_in(kernels, Backend::CUSTOM, layout);
  // It copies bytes, whatever dtype it was registered for.
  if (name == "c_identity" && workers.count(DataType::FLOAT16))
    workers.emplace(DataType::BFLOAT16, workers[DataType::FLOAT16]);
  for (auto [dtype, worker] : workers)
    if (selection.has(name, dtype))
      add({name, {device_backend(), layout, dtype}, {}, *worker, dtype, true}, *worker,
          name == "c_identity" ? worker->InputAt(0).dtype : dtype);
}

void offer_cpu_kernels(const std::string& name, const phi::KernelKeyMap& kernels,
                       const Selection& selection) {
  Workers workers = workers_in(kernels, Backend::CPU, DataLayout::ALL_LAYOUT,
                               is_offered_sparse(name) || reads_or_writes_files(name));
  std::map<DataType, std::pair<DataType, unsigned>> routes;
  for (auto [dtype, worker] : workers) routes[dtype] = {dtype, ~0u};
  // The CPU's own half-precision kernels accumulate in half precision; honest hardware does not.
  // The attributes of index_elementwise_* count in bytes, so these cannot work in a wider type.
  bool keeps_dtype = moves_data(name) || provided.count(name) || name.rfind("index_elementwise_", 0) == 0;
  // A step to the next float32 is lost when the result is rounded, and an update of a widened input too.
  bool can_widen = workers.count(DataType::FLOAT32) && name != "nextafter" && name != "pyramid_hash_grad" &&
                   !reads_or_writes_files(name);
  for (DataType half : {DataType::FLOAT16, DataType::BFLOAT16})
    if (can_widen && !(workers.count(half) && keeps_dtype))
      routes[half] = {DataType::FLOAT32, ~0u};
  for (auto& extra : kWidened)
    if (name == extra.name && workers.count(extra.through))
      routes.insert({extra.dtype, {extra.through, extra.inputs}});
  for (auto [dtype, route] : routes) {
    if (!selection.has(name, dtype)) continue;
    auto [through, inputs] = route;
    // Only beside another dtype does a registration show which arguments are float32 on purpose.
    DataType model = workers.count(dtype)               ? dtype
                     : workers.count(DataType::FLOAT64) ? DataType::FLOAT64
                                                        : through;
    add({name,
         {device_backend(), DataLayout::ALL_LAYOUT, dtype},
         {},
         *workers[through],
         through,
         false,
         inputs},
        *workers[model], model);
  }
}

}  // namespace

void provide(const std::string& name, DataType dtype, const phi::Kernel& kernel) {
  provided[name][{Backend::CPU, DataLayout::ALL_LAYOUT, dtype}] = kernel;
}

void register_kernels() {
  Selection selection;
  for (auto& [name, kernels] : provided)
    if (!is_dropped(name)) offer_cpu_kernels(name, kernels, selection);
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) {
    if (is_dropped(name) || provided.count(name)) continue;
    if (wraps_device_kernel(name)) offer_device_kernels(name, kernels, selection);
    else if (replaces_device_kernel(name) ||
             (!left_to_paddle(name) && workers_in(kernels, Backend::CUSTOM, DataLayout::ALL_LAYOUT).empty()))
      offer_cpu_kernels(name, kernels, selection);
  }
}

const std::map<std::string, std::vector<const Entry*>>& entries() { return by_name; }

void set_registered(const std::string& name, bool registered) {
  // While the plugin loads, its kernels still wait in CustomKernelMap.
  auto& waiting = phi::CustomKernelMap::Instance().Kernels();
  auto& kernels = (waiting.count(name) ? waiting : phi::KernelFactory::Instance().kernels())[name];
  for (const Entry* entry : by_name.at(name)) {
    if (registered) kernels[entry->key] = entry->offered;
    else kernels.erase(entry->key);
  }
}

}  // namespace sim
