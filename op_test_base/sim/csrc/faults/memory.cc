// Faults in what a kernel reads and writes: blocks, bounds, offsets, aliases and stale memory.
#include <cstring>

#include "faults.h"

namespace sim {
namespace {

constexpr int64_t kBlock = 16;        // elements
constexpr size_t kVectorBytes = 256;  // one store of the vector unit

bool on_device(const DenseTensor& tensor, const Call& call) {
  return tensor.place() == call.device.GetPlace();
}

// Run the kernel, then pass each result along with what its memory held before.
template <class Change>
void with_leftovers(Strike& strike, Change change) {
  std::map<const void*, std::string> leftovers;
  for (DenseTensor* output : output_tensors(strike.call))
    if (has_values(*output)) leftovers[address(*output)].assign(address(*output), byte_size(*output));
  strike.call.leftovers = &leftovers;
  compute(strike.call);
  strike.call.leftovers = nullptr;
  for (DenseTensor* result : strike.results()) {
    std::string& before = leftovers[address(*result)];
    before.resize(byte_size(*result));
    Values now = values(*result);
    change(now, Values{before.data(), now.size, now.dtype});
  }
}

void tail_unwritten(Strike& strike) {
  with_leftovers(strike, [](Values now, Values before) {
    size_t width = phi::SizeOf(now.dtype), whole = now.size / kBlock * kBlock;
    memcpy(now.data + whole * width, before.data + whole * width, (now.size - whole) * width);
  });
}

void uncleared(Strike& strike) {
  with_leftovers(strike, [](Values now, Values before) {
    for (int64_t i = 0; i < now.size; ++i) now.set(i, now.get(i) + before.get(i));
  });
}

// The loop stores whole vectors, and goes round once too often.
void overrun(Strike& strike) {
  compute(strike.call);
  for (DenseTensor* result : strike.results()) {
    size_t size = byte_size(*result);
    if (on_device(*result, strike.call))
      memset(address(*result) + size, 0, -size % kVectorBytes + kVectorBytes);
  }
}

// Reads past the limit wrap around to the start, and writes there are lost. Only the tails are copied.
template <int64_t limit>
void narrow_index(Strike& strike) {
  std::map<char*, std::string> tails;
  for (DenseTensor* input : input_tensors(strike.call)) {
    if (!has_values(*input) || input->numel() <= limit) continue;
    size_t head = limit * phi::SizeOf(input->dtype()), size = byte_size(*input) - head;
    char* tail = address(*input) + head;
    if (tails.try_emplace(tail, tail, size).second) memmove(tail, address(*input), size);
  }
  compute(strike.call);
  for (auto& [tail, bytes] : tails) memcpy(tail, bytes.data(), bytes.size());
  for (DenseTensor* result : strike.results()) {
    size_t head = limit * phi::SizeOf(result->dtype());
    if (byte_size(*result) > head) memset(address(*result) + head, 0, byte_size(*result) - head);
  }
}

template <class Change>
void change_input_layouts(Strike& strike, Change change) {
  for (auto& list : strike.call.inputs)
    for (auto*& input : list)
      if (DenseTensor* view = strike.stand_in(input)) change(meta(*view));
  compute(strike.call);
}

void input_overwritten(Strike& strike) {
  compute(strike.call);
  std::set<const void*> written;
  for (DenseTensor* output : output_tensors(strike.call)) written.insert(output->Holder().get());
  for (DenseTensor* input : input_tensors(strike.call)) {
    Values scratch = values(*input);
    if (!scratch.size || !on_device(*input, strike.call) || !written.insert(input->Holder().get()).second)
      continue;
    scratch.set(0, spoiled(scratch.get(0), scratch.dtype));
    return;
  }
}

// Where the result would be a copy of an input, the kernel saves itself the copy.
void output_aliased(Strike& strike) {
  compute(strike.call);
  for (DenseTensor* result : strike.results())
    for (DenseTensor* input : input_tensors(strike.call))
      if (has_values(*input) && input->place() == result->place() &&
          byte_size(*input) == byte_size(*result) &&
          !memcmp(address(*input), address(*result), byte_size(*input))) {
        holder(*result) = input->Holder();
        meta(*result).offset = input->meta().offset;
      }
}

// A cache of results that is keyed on shapes alone.
void stale_result(Strike& strike) {
  compute(strike.call);
  auto results = strike.results();
  auto& kept = strike.memo.results[shapes_of(input_tensors(strike.call)) + shapes_of(results)];
  for (size_t i = 0; i < results.size(); ++i) {
    if (i == kept.size()) kept.emplace_back(address(*results[i]), byte_size(*results[i]));
    memcpy(address(*results[i]), kept[i].data(), kept[i].size());
  }
}

void leak(Strike& strike) {
  compute(strike.call);
  for (DenseTensor* result : strike.results()) new DenseTensor(*result);
}

Faults memory_faults{
    {"tail_unwritten", tail_unwritten},
    {"uncleared", uncleared},
    {"overrun", overrun},
    {"index16", narrow_index<int64_t(1) << 15>},
    {"index32", narrow_index<int64_t(1) << 31>},
    {"leak", leak},
    {"offset_ignored", [](Strike& s) { change_input_layouts(s, [](auto& meta) { meta.offset = 0; }); }},
    {"strides_ignored",
     [](Strike& s) {
       change_input_layouts(s, [](auto& meta) { meta.strides = meta.calc_strides(meta.dims); });
     }},
    {"input_overwritten", input_overwritten},
    {"output_aliased", output_aliased},
    {"stale_result", stale_result},
};

}  // namespace
}  // namespace sim
