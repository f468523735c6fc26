// A kernel call on its stream: it reads what that stream can see, and its writes wait there.
#include <list>

#include "call.h"
#include "kinds.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "streams.h"

namespace sim {
namespace {

bool in_device_memory(const DenseTensor& tensor) {
  return has_values(tensor) && tensor.place().GetType() == phi::AllocationType::CUSTOM;
}

// From the first element to the end of the last, gaps included.
size_t extent(const DenseTensor& tensor) {
  if (tensor.meta().is_contiguous()) return byte_size(tensor);
  int64_t last = 0;
  for (int axis = 0; axis < tensor.dims().size(); ++axis)
    last += (tensor.dims()[axis] - 1) * std::max<int64_t>(tensor.strides()[axis], 0);
  return std::min<size_t>((last + 1) * phi::SizeOf(tensor.dtype()), tensor.capacity() - tensor.meta().offset);
}

void show_stale_inputs(Call& call, C_Stream stream, std::list<DenseTensor>& copies) {
  for (auto& list : call.inputs)
    for (auto*& input : list) {
      auto* dense = dynamic_cast<const DenseTensor*>(input);
      if (!dense || !in_device_memory(*dense)) continue;
      auto stale = stale_bytes(stream, address(*dense), extent(*dense));
      if (!stale) continue;
      DenseTensor& copy = copies.emplace_back(*dense);
      holder(copy) = device_memory(call, dense->capacity());
      memcpy(address(copy), stale->data(), stale->size());
      input = &copy;
    }
}

}  // namespace

C_Stream stream_of(const Call& call) {
  if (call.device.GetPlace().GetType() != phi::AllocationType::CUSTOM) return kHost;
  return static_cast<C_Stream>(static_cast<const phi::CustomContext&>(call.device).stream());
}

void launch(Call& call) {
  // Paddle's own kernels for plugins reach memory only through the runtime's copies.
  if (!is_asynchronous() || call.entry.worker_on_device || call.entry.touches_no_values)
    return dispatch(call);
  C_Stream stream = stream_of(call);
  std::list<DenseTensor> copies;
  show_stale_inputs(call, stream, copies);
  std::vector<std::shared_ptr<phi::Allocation>> inputs;
  for (DenseTensor* input : input_tensors(call)) inputs.push_back(input->Holder());
  std::map<std::pair<char*, size_t>, std::string> before;
  for (DenseTensor* output : output_tensors(call))
    if (in_device_memory(*output))
      before[{address(*output), extent(*output)}] = bytes_before(address(*output), extent(*output));

  dispatch(call);

  for (DenseTensor* output : output_tensors(call)) {
    if (!in_device_memory(*output)) continue;
    auto held = before.find({address(*output), extent(*output)});
    if (held != before.end())
      note_write(stream, address(*output), extent(*output), std::move(before.extract(held).mapped()));
    else if (!std::count(inputs.begin(), inputs.end(), output->Holder()))  // else an input is handed through
      note_write(stream, address(*output), extent(*output), "");
  }
}

}  // namespace sim
