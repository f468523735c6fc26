// The conditions that a call meets.
#include <cmath>
#include <optional>
#include <sstream>

#include "faults.h"
#include "kinds.h"
#include "lengths.h"
#include "plugin.h"

namespace sim {

// A call as its triggers see it. What is costly to find out is found out once, and only if asked for.
class Facts {
 public:
  Facts(const Call& call, Memo& memo)
      : call(call), inputs(input_tensors(call)), outputs(output_tensors(call)), memo_(memo) {}

  const Call& call;
  const std::vector<DenseTensor*> inputs, outputs;

  int64_t ordinal() const { return memo_.calls; }

  bool repeats_shapes() {
    if (!repeats_) repeats_ = !memo_.seen.insert(shapes_of(inputs) + shapes_of(outputs)).second;
    return *repeats_;
  }

  const Survey& input_values() {
    if (!input_values_) input_values_ = survey_of(inputs);
    return *input_values_;
  }

  Survey result_values() { return survey_of(trial_results()); }

  // The inputs and the results. The shape of a result such as nonzero's is known only after a trial run.
  std::vector<DenseTensor*> shaped() {
    auto unknown = [](DenseTensor* output) { return common::contain_unknown_dim(output->dims()); };
    auto all = std::any_of(outputs.begin(), outputs.end(), unknown) ? trial_results() : outputs;
    // Scratch outputs, such as reserve_space, have no elements either.
    for (size_t i = all.size(); i-- > first_output_size();)
      if (all[i]->numel() <= 0) all.erase(all.begin() + i);
    auto& signature = call.entry.worker.args_def().input_defs();
    for (size_t i = 0; i < call.inputs.size(); ++i)
      for (auto* tensor : call.inputs[i])
        for (DenseTensor* leaf : leaves(tensor))
          if (leaf->numel() > 0 || !is_optional(signature[i].type_index)) all.push_back(leaf);
    return all;
  }

  bool in_place() const {
    for (DenseTensor* input : inputs)
      for (DenseTensor* output : outputs)
        if (has_values(*input) && output->Holder() == input->Holder()) return true;
    return false;
  }

 private:
  static Survey survey_of(const std::vector<DenseTensor*>& tensors) {
    Survey found;
    for (DenseTensor* tensor : tensors) survey(values(*tensor), found);
    return found;
  }

  size_t first_output_size() const { return call.outputs.empty() ? 0 : call.outputs[0].size(); }

  // Empty if the kernel cannot be run without effect, as when it updates what its output holds.
  std::vector<DenseTensor*> trial_results() {
    if (!trial_) {
      trial_.emplace();
      bool possible = !in_place() && !call.entry.worker_on_device && !updates_output(call.entry.name) &&
                      !is_collective(call.entry.name);
      for (auto& list : call.outputs)
        for (auto* output : list) possible &= !output || dynamic_cast<DenseTensor*>(output);
      auto engine = call.device.GetGenerator()->GetCPUEngine();
      std::mt19937_64 before = *engine;
      if (possible) trial_ = compute_aside(call, call.inputs);
      *engine = before;
    }
    std::vector<DenseTensor*> results;
    for (DenseTensor& result : *trial_) results.push_back(&result);
    return results;
  }

  Memo& memo_;
  std::optional<bool> repeats_;
  std::optional<Survey> input_values_;
  std::optional<std::deque<DenseTensor>> trial_;
};

namespace {

struct Printer {
  std::ostream& text;

  void operator()(const phi::Scalar& value) const { text << value.to<double>(); }
  void operator()(const phi::IntArray& list) const { (*this)(list.GetData()); }
  void operator()(const phi::TensorRef&) const {}

  template <class T>
  void operator()(const std::vector<T>& list) const {
    for (const T& item : list) (*this)(item), text << ' ';
  }

  template <class T>
  void operator()(const T& value) const {
    text << value;
  }
};

using Test = std::function<bool(const DenseTensor&)>;

bool any(const std::vector<DenseTensor*>& tensors, const Test& test) {
  for (DenseTensor* tensor : tensors)
    if (test(*tensor)) return true;
  return false;
}

Trigger in_inputs(Test test) {
  return [=](Facts& facts) { return any(facts.inputs, test); };
}

// Going by the shapes that Paddle infers before the call.
Trigger in_arguments(Test test) {
  return [=](Facts& facts) { return any(facts.inputs, test) || any(facts.outputs, test); };
}

Trigger in_inputs_or_results(Test test) {
  return [=](Facts& facts) { return any(facts.shaped(), test); };
}

// Scalars and scratch tensors beside the first operand do not count.
bool first_is(Facts& facts, const Test& test) {
  auto& tensors = facts.inputs.empty() ? facts.outputs : facts.inputs;
  return !tensors.empty() && test(*tensors[0]);
}

bool is_empty(const DenseTensor& tensor) { return tensor.numel() == 0 && tensor.dims().size() > 0; }

bool is_scalar(const DenseTensor& tensor) { return tensor.dims().size() == 0; }

bool at_offset(const DenseTensor& tensor) { return has_values(tensor) && tensor.meta().offset; }

bool has_gaps(const DenseTensor& tensor) { return has_values(tensor) && !tensor.meta().is_contiguous(); }

int64_t length_from_end(const DenseTensor& tensor, int back) {
  return back <= tensor.dims().size() ? tensor.dims()[tensor.dims().size() - back] : 1;
}

// Whether `x` has length 1 on an axis where `y` is longer, the last `skipped` axes apart.
bool expands_to(const DenseTensor& x, const DenseTensor& y, int skipped = 0) {
  for (int back = skipped + 1; back <= y.dims().size(); ++back)
    if (length_from_end(x, back) == 1 && length_from_end(y, back) > 1) return true;
  return false;
}

bool broadcasts(Facts& facts) {
  int skipped = facts.call.entry.name.rfind("matmul", 0) == 0 ? 2 : 0;
  size_t operands = std::min<size_t>(broadcast_operands(facts.call.entry.name), facts.inputs.size());
  for (size_t i = 0; i < operands; ++i)
    for (size_t j = 0; j < operands; ++j)
      if (expands_to(*facts.inputs[i], *facts.inputs[j], skipped)) return true;
  return false;
}

bool shares_input(Facts& facts) {
  std::set<const char*> starts;
  return any(facts.inputs,
             [&](auto& input) { return has_values(input) && !starts.insert(address(input)).second; });
}

bool has_list_of_one(Facts& facts) {
  auto& inputs = facts.call.inputs;
  auto& signature = facts.call.entry.worker.args_def().input_defs();
  for (size_t i = 0; i < inputs.size(); ++i)
    if (inputs[i].size() == 1 && inputs[i][0] && is_list(signature[i].type_index)) return true;
  return false;
}

bool lacks_output(Facts& facts) {
  for (auto& list : facts.call.outputs)
    if (std::count(list.begin(), list.end(), nullptr)) return true;
  return false;
}

bool has_output(const Call& call, size_t index) {
  if (index >= call.outputs.size()) return false;
  auto& list = call.outputs[index];
  return std::count(list.begin(), list.end(), nullptr) < list.size();
}

bool has_negative(const std::vector<int64_t>& numbers) {
  return std::any_of(numbers.begin(), numbers.end(), [](int64_t number) { return number < 0; });
}

// Those that a trace reports: they take no argument, and need no trial run.
const std::map<std::string, Trigger> kTraced = {
    {"dygraph", [](Facts& f) { return f.call.dygraph; }},
    {"static", [](Facts& f) { return !f.call.dygraph; }},
    {"second", [](Facts& f) { return f.repeats_shapes(); }},
    {"nan", [](Facts& f) { return f.input_values().nan; }},
    {"infinite", [](Facts& f) { return f.input_values().infinite; }},
    {"negative", [](Facts& f) { return f.input_values().negative; }},
    {"rank4", in_arguments([](auto& t) { return t.dims().size() >= 4; })},
    {"high_rank", in_arguments([](auto& t) { return t.dims().size() >= 5; })},
    {"large", in_arguments([](auto& t) { return t.numel() > 1024; })},
    {"ragged", in_arguments([](auto& t) { return t.numel() > 0 && t.numel() % 16; })},
    {"first_scalar", [](Facts& f) { return first_is(f, is_scalar); }},
    {"first_empty",
     [](Facts& f) {
       return first_is(f, [](auto& t) { return !t.numel(); }) ||
              (!f.outputs.empty() && !f.outputs[0]->numel());
     }},
    {"offset", in_inputs(at_offset)},
    {"strided", in_inputs(has_gaps)},
    {"view", in_inputs([](auto& t) { return at_offset(t) || has_gaps(t); })},
    {"in_place", [](Facts& f) { return f.in_place(); }},
    {"same_input", shares_input},
    {"broadcast", broadcasts},
    {"broadcast_x", [](Facts& f) { return f.inputs.size() >= 2 && expands_to(*f.inputs[0], *f.inputs[1]); }},
    {"broadcast_y", [](Facts& f) { return f.inputs.size() >= 2 && expands_to(*f.inputs[1], *f.inputs[0]); }},
    {"single", has_list_of_one},
    {"partial", lacks_output},
};

bool meets_nonfinite(Facts& facts) {
  auto nonfinite = [](const Survey& found) { return found.nan || found.infinite; };
  return nonfinite(facts.input_values()) || nonfinite(facts.result_values());
}

// The lengths of an axis in the tensors of an input, of which a list has several.
std::vector<int64_t> lengths_of(const Call& call, size_t input, int64_t axis) {
  std::vector<int64_t> lengths;
  if (input >= call.inputs.size()) return lengths;
  for (auto* tensor : call.inputs[input])
    for (DenseTensor* leaf : leaves(tensor))
      if (int rank = leaf->dims().size(); axis >= -rank && axis < rank)
        lengths.push_back(leaf->dims()[(axis + rank) % rank]);
  return lengths;
}

// The numbers are a length, an axis and, unless it is the first, the place of an input.
template <class Compare>
Trigger on_axis(std::vector<int64_t> numbers, Compare compare) {
  numbers.resize(3);
  return [=](Facts& facts) {
    auto lengths = lengths_of(facts.call, numbers[2], numbers[1]);
    return std::any_of(lengths.begin(), lengths.end(), [&](int64_t each) { return compare(each, numbers[0]); });
  };
}

bool begins_masked(const DenseTensor& tensor, int64_t count) {
  Values numbers = values(tensor);
  int64_t width = length_from_end(tensor, 1);
  for (int64_t row = 0; row < numbers.size && count < width; row += width) {
    int64_t masked = 0;
    while (masked < width && numbers.get(row + masked) == -INFINITY) ++masked;
    if (masked >= count && masked < width) return true;
  }
  return false;
}

template <class Compare>
Trigger on_attribute(std::vector<int64_t> numbers, Compare compare) {
  return [=](Facts& facts) {
    if (size_t(numbers[0]) >= facts.call.attributes.size()) return false;
    auto given = integers_of(facts.call.attributes[numbers[0]]);
    return std::any_of(given.begin(), given.end(), [&](int64_t each) { return compare(each, numbers[1]); });
  };
}

Trigger long_axis(std::vector<int64_t> numbers) {
  if (numbers.size() == 1)
    return in_inputs_or_results([=](auto& tensor) {
      for (int axis = 0; axis < tensor.dims().size(); ++axis)
        if (tensor.dims()[axis] >= numbers[0]) return true;
      return false;
    });
  return on_axis(numbers, std::greater_equal());
}

}  // namespace

std::string text_of(const phi::Attribute& attribute) {
  std::ostringstream text;
  paddle::visit(Printer{text}, attribute);
  return text.str();
}

std::vector<int64_t> integers_of(const phi::Attribute& attribute) {
  std::istringstream text(text_of(attribute));
  return {std::istream_iterator<int64_t>(text), {}};
}

std::string shapes_of(const std::vector<DenseTensor*>& tensors) {
  std::string text;
  for (auto* tensor : tensors) {
    text += std::to_string(int(tensor->dtype())) + "[";
    for (int axis = 0; axis < tensor->dims().size(); ++axis)
      text += std::to_string(tensor->dims()[axis]) + ",";
  }
  return text;
}

Trigger trigger_named(const std::string& text) {
  if (kTraced.count(text)) return kTraced.at(text);
  if (text == "empty") return in_inputs_or_results(is_empty);
  if (text == "zero_rank") return in_inputs_or_results(is_scalar);
  if (text == "first") return [](Facts& f) { return f.ordinal() == 1; };
  if (text == "nonfinite") return meets_nonfinite;
  if (auto parts = split(text, '='); parts.size() == 2) {
    if (parts[0] == "where")
      return [words = split(parts[1], '/')](Facts& f) { return meets_comparison(f.call, words); };
    std::vector<int64_t> numbers;
    for (auto& word : split(parts[1], parts[0] == "shape" ? 'x' : '/')) numbers.push_back(std::stoll(word));
    if (parts[0] == "length") return long_axis(numbers);
    if (parts[0] == "shorter") return on_axis(numbers, std::less());
    if (parts[0] == "given") return on_attribute(numbers, std::equal_to());
    if (parts[0] == "least") return on_attribute(numbers, std::greater_equal());
    if (parts[0] == "rank") return in_arguments([=](auto& t) { return t.dims().size() >= numbers[0]; });
    if (parts[0] == "ragged") return in_arguments([=](auto& t) { return t.numel() > 0 && t.numel() % numbers[0]; });
    if (parts[0] == "masked") return in_inputs([=](auto& t) { return begins_masked(t, numbers[0]); });
    if (parts[0] == "inputs") return [=](Facts& f) { return int64_t(f.inputs.size()) >= numbers[0]; };
    if (parts[0] == "shape")
      return in_inputs([=](auto& t) { return common::vectorize(t.dims()) == numbers; });
    if (parts[0] == "elements") return in_inputs_or_results([=](auto& t) { return t.numel() > numbers[0]; });
    if (parts[0] == "call") return [=](Facts& f) { return f.ordinal() >= numbers[0]; };
  }
  size_t n;
  if (sscanf(text.c_str(), "output%zu", &n) == 1) return [=](Facts& f) { return has_output(f.call, n); };
  if (sscanf(text.c_str(), "empty_attribute%zu", &n) == 1)
    return
        [=](Facts& f) { return n < f.call.attributes.size() && integers_of(f.call.attributes[n]).empty(); };
  if (sscanf(text.c_str(), "negative_attribute%zu", &n) == 1)
    return [=](Facts& f) {
      return n < f.call.attributes.size() && has_negative(integers_of(f.call.attributes[n]));
    };
  return [=](Facts& f) { return phi::DataTypeToString(f.call.entry.dtype()) == text; };
}

bool meets_all(const std::vector<Trigger>& triggers, const Call& call, Memo& memo) {
  if (triggers.empty()) return true;
  Facts facts(call, memo);
  facts.repeats_shapes();  // a call counts as seen even if it fails another trigger
  return std::all_of(triggers.begin(), triggers.end(), [&](auto& trigger) { return trigger(facts); });
}

void add_lengths(const Call& call, std::map<int, int64_t>& longest) {
  for (int axis : {0, 1, -2, -1})
    for (int64_t length : lengths_of(call, 0, axis)) longest[axis] = std::max(longest[axis], length);
}

void add_triggers_met(const Call& call, Memo& memo, std::set<std::string>& met) {
  Facts facts(call, memo);
  met.insert(phi::DataTypeToString(call.entry.dtype()));
  for (auto& [name, trigger] : kTraced)
    if (!met.count(name) && trigger(facts)) met.insert(name);
  for (size_t i = 0; i < call.outputs.size(); ++i)
    if (has_output(call, i)) met.insert("output" + std::to_string(i));
  for (size_t i = 0; i < call.attributes.size(); ++i) {
    auto numbers = integers_of(call.attributes[i]);
    if (numbers.empty()) met.insert("empty_attribute" + std::to_string(i));
    if (has_negative(numbers)) met.insert("negative_attribute" + std::to_string(i));
  }
}

}  // namespace sim
