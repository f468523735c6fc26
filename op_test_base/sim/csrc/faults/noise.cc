// An honest kernel that rounds differently from the CPU's. Equal inputs still give equal results.
#include <cmath>
#include <cstring>

#include "faults.h"
#include "kinds.h"

namespace sim {
namespace {

constexpr int kMostPlaces = 2;
constexpr double kLargestKeptWhole = 64;

bool all_finite(const std::vector<DenseTensor*>& tensors) {
  for (DenseTensor* tensor : tensors) {
    Values numbers = values(*tensor);
    for (int64_t i = 0; i < numbers.size; ++i)
      if (!std::isfinite(numbers.get(i))) return false;
  }
  return true;
}

// The input in which the kernel is a plain sum, if another order of that sum would show.
int summed_input(const Call& call) {
  DataType dtype = call.entry.dtype();
  if (dtype != DataType::FLOAT32 && dtype != DataType::FLOAT64) return -1;
  int input = sums_first_input(call.entry.name) ? 0
              : sums_upstream(call.entry.name)  ? last_operand(call)
                                                : -1;
  if (input < 0 || !has_values(*leaves(call.inputs[input][0])[0])) return -1;
  for (DenseTensor* output : output_tensors(call))
    if (output->dtype() != dtype) return -1;
  return all_finite(input_tensors(call)) ? input : -1;  // zero times infinity would be NaN
}

// Deal the terms into two halves at random, sum each half, and add the two: a real other order.
void compute_in_halves(Call& call, int input, uint64_t seed) {
  std::deque<DenseTensor> sums[2];
  for (int half : {0, 1}) {
    DenseTensor part = copy_of(*leaves(call.inputs[input][0])[0], call);
    Values terms = values(part);
    for (int64_t i = 0; i < terms.size; ++i)
      if (int(scramble(seed + i) % 2) != half) terms.set(i, 0);
    Inputs inputs = call.inputs;
    inputs[input][0] = &part;
    sums[half] = compute_aside(call, inputs);
  }
  compute(call);
  auto outputs = output_tensors(call);
  for (size_t n = 0; n < outputs.size(); ++n) {
    Values result = values(*outputs[n]), first = values(sums[0][n]), second = values(sums[1][n]);
    if (first.size != result.size) continue;
    for (int64_t i = 0; i < result.size; ++i)
      if (auto sum = first.get(i) + second.get(i); result.get(i) != 0 && std::isfinite(sum))
        result.set(i, sum);
  }
}

uint64_t bits_of(double value) {
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// The magnitudes in some tensors. A flat table, since a model's weights are too many for a node each.
class Sizes {
 public:
  explicit Sizes(const std::vector<DenseTensor*>& tensors) {
    size_t count = 0;
    for (DenseTensor* tensor : tensors) count += values(*tensor).size;
    slots_.resize(2 * count + 1);
    for (DenseTensor* tensor : tensors) {
      Values numbers = values(*tensor);
      for (int64_t i = 0; i < numbers.size && is_floating(numbers.dtype); ++i) {
        uint64_t bits = bits_of(std::fabs(numbers.get(i)));
        slot_of(bits) = bits;
      }
    }
  }

  bool has(double value) { return slot_of(bits_of(std::fabs(value))); }

 private:
  uint64_t& slot_of(uint64_t bits) {
    size_t at = scramble(bits) % slots_.size();
    while (slots_[at] && slots_[at] != bits) at = (at + 1) % slots_.size();
    return slots_[at];
  }

  std::vector<uint64_t> slots_;  // 0 is a free one
};

// Small whole numbers stay, and nothing crosses 1 or changes sign: no hardware gives a sigmoid over 1.
double moved(double value, DataType dtype, uint64_t seed) {
  double size = std::fabs(value);
  if (!std::isfinite(value) || (size <= kLargestKeptWhole && size == std::floor(size))) return value;
  int places = int(scramble(bits_of(size) ^ seed) % (2 * kMostPlaces + 1)) - kMostPlaces;
  double place = std::ldexp(epsilon(dtype), std::ilogb(std::max(size, smallest_normal(dtype))));
  double other = rounded(size + places * place, dtype);
  bool crosses = other <= 0 || !std::isfinite(other) || (other < 1) != (size < 1);
  return crosses || std::fabs(other - size) > kMostPlaces * place ? value : std::copysign(other, value);
}

}  // namespace

void compute_with_noise(Call& call, uint64_t seed) {
  const std::string& name = call.entry.name;
  if (is_exact(name) || is_random(name)) return compute(call);
  seed = scramble(seed ^ std::hash<std::string>()(name));
  // An input that is handed through as an output stays as it is; one that is updated in place does not.
  std::set<const void*> settled;
  for (DenseTensor* input : input_tensors(call)) settled.insert(values(*input).data);
  for (DenseTensor* output : output_tensors(call)) settled.erase(values(*output).data);
  Sizes copied(may_select(name) ? input_tensors(call) : std::vector<DenseTensor*>());
  if (int input = summed_input(call); input >= 0) compute_in_halves(call, input, seed);
  else compute(call);

  for (DenseTensor* result : output_tensors(call)) {
    Values numbers = values(*result);
    if (!is_floating(numbers.dtype) || !settled.insert(numbers.data).second) continue;
    numbers.map([&](double value) { return copied.has(value) ? value : moved(value, numbers.dtype, seed); });
  }
}

}  // namespace sim
