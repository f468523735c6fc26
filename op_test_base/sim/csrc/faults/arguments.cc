// A call's arguments as named terms, and the trigger that compares one of them.
#include <cmath>
#include <cstring>
#include <iomanip>
#include <iterator>
#include <sstream>

#include "faults.h"
#include "plugin.h"

namespace sim {
namespace {

std::string text_of_number(double value) {
  std::ostringstream text;
  text << std::setprecision(17) << value;
  return text.str();
}

bool is_number(const std::string& text, double& value) {
  char* end = nullptr;
  value = strtod(text.c_str(), &end);
  return !text.empty() && !*end;
}

void add_items(Terms& terms, const std::string& name, const std::vector<std::string>& items) {
  for (int at = 0, count = items.size(); at < count; ++at)
    terms[name + std::to_string(at)] = terms[name + std::to_string(at - count)] = items[at];
}

void add_tensor(Terms& terms, const std::string& name, const DenseTensor& tensor, bool with_values) {
  if (common::contain_unknown_dim(tensor.dims())) return;
  std::vector<std::string> lengths;
  for (int64_t length : common::vectorize(tensor.dims())) lengths.push_back(std::to_string(length));
  terms[name + ".ndim"] = std::to_string(lengths.size());
  terms[name + ".size"] = std::to_string(tensor.numel());
  add_items(terms, name + ".shape", lengths);
  if (!with_values || !tensor.meta().is_contiguous()) return;
  Values numbers = values(tensor);
  double least = INFINITY, most = -INFINITY;
  for (int64_t at = 0; at < numbers.size; ++at)
    if (double value = numbers.get(at); std::isfinite(value))
      least = std::min(least, value), most = std::max(most, value);
  if (least > most) return;
  terms[name + ".min"] = text_of_number(least);
  terms[name + ".max"] = text_of_number(most);
  terms[name + ".absmax"] = text_of_number(std::max(-least, most));
}

void add_attribute(Terms& terms, const std::string& name, const phi::Attribute& attribute, phi::AttributeType type) {
  using Type = phi::AttributeType;
  static const std::set lists = {Type::BOOLS,    Type::INT32S,  Type::INT64S,  Type::FLOAT32S,
                                 Type::FLOAT64S, Type::STRINGS, Type::SCALARS, Type::INT_ARRAY};
  if (!lists.count(type)) return void(terms[name] = text_of(attribute));
  std::istringstream text(text_of(attribute));
  std::vector<std::string> items{std::istream_iterator<std::string>(text), {}};
  terms[name + ".len"] = std::to_string(items.size());
  add_items(terms, name + ".item", items);
}

// A term, its remainder as in `i0.size%16`, or else the text itself. Empty if the call lacks the term.
std::string value_of(const Terms& terms, const std::string& text) {
  auto parts = split(text, '%');
  bool is_term = text.size() > 1 && std::strchr("iao", text[0]) && std::isdigit(text[1]);
  if (!is_term) return text;
  auto found = terms.find(parts[0]);
  double value;
  if (found == terms.end()) return "";
  if (parts.size() < 2 || !is_number(found->second, value)) return found->second;
  double modulus = std::stod(parts[1]);
  return text_of_number(value - std::floor(value / modulus) * modulus);
}

bool has_element(const Call& call, size_t input, double wanted) {
  for (auto* tensor : input < call.inputs.size() ? call.inputs[input] : Inputs::value_type())
    for (DenseTensor* leaf : leaves(tensor))
      for (int64_t at = 0, size = values(*leaf).size; at < size; ++at)
        if (values(*leaf).get(at) == wanted) return true;
  return false;
}

}  // namespace

Terms terms_of(const Call& call, bool with_values) {
  Terms terms;
  auto& signature = call.entry.worker.args_def();
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    std::string name = "i" + std::to_string(i);
    auto& list = call.inputs[i];
    auto first = list.empty() ? std::vector<DenseTensor*>() : leaves(list[0]);
    if (is_optional(signature.input_defs()[i].type_index)) terms[name + ".given"] = first.empty() ? "0" : "1";
    if (is_list(signature.input_defs()[i].type_index)) terms[name + ".len"] = std::to_string(list.size());
    if (!first.empty()) add_tensor(terms, name, *first[0], with_values);
  }
  for (size_t i = 0; i < call.attributes.size(); ++i)
    add_attribute(terms, "a" + std::to_string(i), call.attributes[i], signature.attribute_defs()[i].type_index);
  if (auto results = output_tensors(call); !results.empty()) add_tensor(terms, "o0", *results[0], false);
  return terms;
}

bool meets_comparison(const Call& call, const std::vector<std::string>& words) {
  bool with_values = false;
  for (auto& word : words) with_values |= word.find(".m") != word.npos || word.find(".absmax") != word.npos;
  Terms terms = terms_of(call, with_values);
  std::string left = value_of(terms, words[0]), relation = words[1], right = value_of(terms, words[2]);
  double x, y;
  if (relation == "has") return is_number(right, y) && has_element(call, std::stoul(words[0].substr(1)), y);
  if (left.empty() || right.empty()) return false;
  if (!is_number(left, x) || !is_number(right, y)) return relation == (left == right ? "eq" : "ne");
  return relation == "eq" ? x == y : relation == "ne" ? x != y : relation == "gt" ? x > y : x < y;
}

}  // namespace sim
