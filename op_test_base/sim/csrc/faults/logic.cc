// Faults in what a kernel sets out to compute: attributes, gradients, repeats, ties and random numbers.
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "faults.h"
#include "plugin.h"

namespace sim {
namespace {

using Number = Values::Number;

// `text` as an attribute of the type of `like`. A list keeps its length, each item being that value.
struct Parser {
  const std::string& text;

  std::string operator()(const std::string&) const { return text; }
  phi::IntArray operator()(const phi::IntArray& like) const { return (*this)(like.GetData()); }

  phi::Scalar operator()(const phi::Scalar& like) const {
    return is_floating(like.dtype()) ? phi::Scalar((*this)(0.0)) : phi::Scalar((*this)(int64_t()));
  }

  template <class T>
  std::vector<T> operator()(const std::vector<T>& like) const {
    return like.empty() ? like : std::vector<T>(like.size(), (*this)(T(like[0])));
  }

  template <class T>
  T operator()(const T& like) const {
    if constexpr (std::is_arithmetic_v<T>) return T(text == "true" ? 1 : atof(text.c_str()));
    else return like;
  }
};

// The argument is INDEX/VALUE; the value `inverted` gives 1 - x.
void attribute(Strike& strike) {
  auto parts = split(strike.argument, '/');
  size_t index = atoi(parts.at(0).c_str());
  if (index < strike.call.attributes.size()) {
    auto& given = strike.call.attributes[index];
    std::string text =
        parts.at(1) == "inverted" ? std::to_string(1 - atof(text_of(given).c_str())) : parts[1];
    given = paddle::visit([&](const auto& like) { return phi::Attribute(Parser{text}(like)); }, given);
  }
  compute(strike.call);
}

// A cache of compiled operators that is keyed on the inputs' shapes alone.
void stale_attributes(Strike& strike) {
  Call& call = strike.call;
  auto key = phi::DataTypeToString(call.entry.dtype()) + shapes_of(input_tensors(call));
  call.attributes = strike.memo.attributes.try_emplace(key, call.attributes).first->second;
  compute(call);
}

// Only the first item along the leading axis is computed; the others repeat it.
void first_batch(Strike& strike) {
  compute(strike.call);
  for (DenseTensor* result : strike.results()) {
    if (result->dims().size() < 2) continue;
    size_t size = byte_size(*result) / result->dims()[0];
    for (int64_t i = 1; i < result->dims()[0]; ++i)
      memcpy(address(*result) + i * size, address(*result), size);
  }
}

template <class Change>
void change_upstream(Strike& strike, Change change) {
  if (int input = last_operand(strike.call); input >= 0)
    for (size_t item = 0; item < strike.call.inputs[input].size(); ++item)
      change(strike.substitute(input, item));
  compute(strike.call);
}

void rotate(Values numbers) {
  size_t width = phi::SizeOf(numbers.dtype);
  if (numbers.size) std::rotate(numbers.data, numbers.data + width, numbers.data + numbers.size * width);
}

void average(Values numbers) {
  Number total = 0;
  for (int64_t i = 0; i < numbers.size; ++i) total += numbers.get(i);
  numbers.map([&](Number) { return total / numbers.size; });
}

// The gradient of a broadcast operand is a mean where it should be a sum.
void unsummed(Strike& strike) {
  int input = last_operand(strike.call);
  int64_t upstream = input < 0 ? 0 : input_tensors(strike.call).back()->numel();
  strike.change_results([&](Values gradient) {
    if (upstream > gradient.size) gradient.map([&](Number x) { return x * gradient.size / upstream; });
  });
}

// An element that several indices name gets one share in place of their sum. These kernels are linear
// in their last operand, so a run on ones counts the indices that name each element.
void repeats_lost(Strike& strike) {
  Call& call = strike.call;
  int input = last_operand(call);
  auto* updates = input < 0 ? nullptr : dynamic_cast<const DenseTensor*>(call.inputs[input][0]);
  if (!updates || !has_values(*updates) || !dynamic_cast<DenseTensor*>(call.outputs[0][0]))
    return compute(call);
  auto with_updates = [&](Number value) {
    DenseTensor constant = copy_of(*updates, call);
    values(constant).map([&](Number) { return value; });
    Inputs inputs = call.inputs;
    inputs[input][0] = &constant;
    return compute_aside(call, inputs)[0];
  };
  DenseTensor none = with_updates(0), ones = with_updates(1);
  compute(call);
  Values base = values(none), raised = values(ones), result = values(*output_tensors(call)[0]);
  for (int64_t i = 0; i < result.size; ++i)
    if (Number count = std::round(raised.get(i) - base.get(i)); count > 1)
      result.set(i, base.get(i) + (result.get(i) - base.get(i)) / count);
}

// Among equal values, some count as a shade larger.
void ties(Strike& strike) {
  std::unordered_map<double, int> occurrences;
  auto inputs = input_tensors(strike.call);
  bool two_operands = strike.call.entry.name.find("imum") != std::string::npos;
  for (size_t input = 0; input < inputs.size() && input <= two_operands; ++input) {
    Values numbers = values(*inputs[input]);
    for (int64_t i = 0; i < numbers.size; ++i) ++occurrences[numbers.get(i)];
  }
  Values x = strike.substitute(0);
  for (int64_t i = 0; i < x.size; ++i)
    if (double value = x.get(i); occurrences[value] > 1 && scramble(i + strike.memo.strikes) % 2)
      x.set(i, value + std::max(std::fabs(value) * epsilon(x.dtype), smallest_normal(x.dtype)));
  compute(strike.call);
}

std::mt19937_64& engine(Strike& strike) { return *strike.call.device.GetGenerator()->GetCPUEngine(); }

// One value in four is the larger of two draws.
void biased(Strike& strike) {
  auto others = compute_aside(strike.call, strike.call.inputs);
  compute(strike.call);
  auto results = output_tensors(strike.call);
  for (size_t n = 0; n < results.size(); ++n) {
    Values drawn = values(*results[n]), again = values(others[n]);
    for (int64_t i = 0; i < std::min(drawn.size, again.size); i += 4)
      drawn.set(i, std::max(drawn.get(i), again.get(i)));
  }
}

void seed_ignored(Strike& strike) {
  static uint64_t calls = 0;
  engine(strike).seed(scramble(++calls));
  compute(strike.call);
}

void same_numbers(Strike& strike) {
  std::mt19937_64 before = engine(strike);
  compute(strike.call);
  engine(strike) = before;
}

Faults logic_faults{
    {"attribute", attribute},
    {"stale_attributes", stale_attributes},
    {"first_batch", first_batch},
    {"unsummed", unsummed},
    {"upstream_ignored",
     [](Strike& s) { change_upstream(s, [](Values v) { v.map([](Number) { return 1; }); }); }},
    {"upstream_permuted", [](Strike& s) { change_upstream(s, rotate); }},
    {"upstream_averaged", [](Strike& s) { change_upstream(s, average); }},
    {"repeats_lost", repeats_lost},
    {"ties", ties},
    {"biased", biased},
    {"seed_ignored", seed_ignored},
    {"same_numbers", same_numbers},
};

}  // namespace
}  // namespace sim
