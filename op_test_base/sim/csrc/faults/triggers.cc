// The conditions that a call meets.
#include <cmath>
#include <sstream>

#include "faults.h"

namespace sim {
namespace {

using Met = std::set<std::string>;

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

void look_at_values(const DenseTensor& input, Met& met) {
  Values numbers = values(input);
  bool nan = false, infinite = false, negative = false;
  for (int64_t i = 0; i < numbers.size; ++i) {
    auto value = numbers.get(i);
    nan |= std::isnan(value), infinite |= std::isinf(value), negative |= value < 0;
  }
  if (nan) met.insert("nan");
  if (infinite) met.insert("infinite");
  if (negative) met.insert("negative");
}

void look_at_shape(const DenseTensor& tensor, Met& met) {
  if (tensor.dims().size() == 0) met.insert("rank0");
  if (tensor.dims().size() >= 4) met.insert("rank4");
  if (tensor.dims().size() >= 5) met.insert("rank5");
  if (tensor.numel() > 1024) met.insert("large");
  if (tensor.numel() > 0 && tensor.numel() % 16) met.insert("ragged");
  if (tensor.numel() == 0) met.insert("empty");
}

// Of two operands, the one that has to be expanded to the other's shape.
void look_at_broadcast(const phi::DDim& x, const phi::DDim& y, Met& met) {
  for (int back = 1; back <= std::max(x.size(), y.size()); ++back) {
    int64_t left = back <= x.size() ? x[x.size() - back] : 1,
            right = back <= y.size() ? y[y.size() - back] : 1;
    if (left == 1 && right > 1) met.insert("broadcast_x");
    if (right == 1 && left > 1) met.insert("broadcast_y");
  }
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
  for (auto* tensor : tensors)
    text += phi::DataTypeToString(tensor->dtype()) + "[" + tensor->dims().to_str() + "]";
  return text;
}

Met triggers_met(const Call& call, Memo& memo) {
  Met met{phi::DataTypeToString(call.entry.dtype()), call.dygraph ? "dygraph" : "static"};
  auto inputs = input_tensors(call), outputs = output_tensors(call);
  if (!memo.seen.insert(shapes_of(inputs) + shapes_of(outputs)).second) met.insert("second");
  for (DenseTensor* input : inputs) {
    look_at_values(*input, met);
    if (!has_values(*input)) continue;
    if (input->meta().offset) met.insert("offset");
    if (!input->meta().is_contiguous()) met.insert("strided");
    for (DenseTensor* output : outputs)
      if (output->Holder() == input->Holder()) met.insert("in_place");
  }
  // Scalars and scratch tensors beside the operands do not make a call 0-D or empty.
  if (auto& main = inputs.empty() ? outputs : inputs; !main.empty()) look_at_shape(*main[0], met);
  Met others;
  for (auto* tensors : {&inputs, &outputs})
    for (DenseTensor* tensor : *tensors) look_at_shape(*tensor, others);
  others.erase("rank0");
  if (outputs.empty() || outputs[0]->numel()) others.erase("empty");
  met.merge(others);
  if (inputs.size() >= 2) look_at_broadcast(inputs[0]->dims(), inputs[1]->dims(), met);

  auto& signature = call.entry.worker.args_def();
  for (size_t i = 0; i < call.inputs.size(); ++i)
    if (call.inputs[i].size() == 1 && call.inputs[i][0] && is_list(signature.input_defs()[i].type_index))
      met.insert("single");
  for (size_t i = 0; i < call.outputs.size(); ++i)
    for (auto* output : call.outputs[i]) met.insert(output ? "output" + std::to_string(i) : "partial");
  for (size_t i = 0; i < call.attributes.size(); ++i) {
    auto numbers = integers_of(call.attributes[i]);
    if (numbers.empty()) met.insert("empty_attribute" + std::to_string(i));
    for (int64_t number : numbers)
      if (number < 0) met.insert("negative_attribute" + std::to_string(i));
  }
  return met;
}

}  // namespace sim
