// Formulas that are right on paper, and wrong in floating point for some values.
#include <cmath>

#include "faults.h"
#include "plugin.h"

namespace sim {
namespace {

// Where each element of the input has a result of its own, only that one is lost.
void nan_between(Strike& strike) {
  auto bounds = split(strike.argument, '/');
  double low = std::stod(bounds.at(0)), high = std::stod(bounds.at(1));
  Values x = strike.substitute(0);
  std::vector<int64_t> lost;
  for (int64_t i = 0; i < x.size; ++i)
    if (x.get(i) >= low && x.get(i) <= high) lost.push_back(i);
  strike.change_results([&](Values result) {
    if (is_floating(result.dtype))
      for (int64_t i : lost) result.set(i * result.size / x.size, NAN);
  });
}

void through_one(Strike& strike) {
  auto change = [](Values numbers) {
    if (numbers.dtype == DataType::FLOAT32) numbers.map([](float x) { return (1 + x) - 1; });
  };
  strike.change_inputs(change);
  strike.change_results(change);
}

// Beyond the limit, whole turns are taken off with a float32 for 2 pi.
void coarse_angle(Strike& strike) {
  float limit = std::stof(strike.argument), turn = 2 * M_PI;
  strike.substitute(0).map([&](Values::Number x) -> Values::Number {
    return std::fabs(x) > limit ? std::fmod(float(x), turn) : x;
  });
  compute(strike.call);
}

void through_float(Strike& strike) {
  int bits = std::stoi(strike.argument);
  auto change = [&](Values numbers) {
    if (is_integer(numbers.dtype))
      numbers.map([&](Values::Number value) {
        int exponent;
        Values::Number mantissa = std::frexp(value, &exponent);
        return std::ldexp(std::trunc(std::ldexp(mantissa, bits)), exponent - bits);
      });
  };
  change(strike.substitute(0));
  strike.change_results(change);
}

void from_zero(Strike& strike) {
  strike.substitute(0).map([](Values::Number x) { return x < 0 ? 0 : x; });
  compute(strike.call);
}

struct Moments {
  double count = 0, sum = 0, squares = 0, deviations = 0;

  double mean() const { return sum / count; }
  double variance() const { return deviations / count; }
};

// Rescales the result of layer_norm, or of batch_norm in training, to the variance that `estimate` gives.
template <class Estimate>
void with_variance(Strike& strike, Estimate estimate) {
  Call& call = strike.call;
  compute(call);
  bool by_row = call.entry.name == "layer_norm";
  if ((!by_row && call.entry.name != "batch_norm") || strike.results().empty()) return;
  auto flag = [&](int index) { return paddle::get<bool>(call.attributes[index]); };
  const DenseTensor& input = *leaves(call.inputs[0][0])[0];
  Values x = values(input), y = values(*strike.results()[0]);
  if (!x.size || (!by_row && (flag(0) || flag(4)))) return;
  auto dims = input.dims();
  int axis = by_row ? integers_of(call.attributes[1])[0] : text_of(call.attributes[3])[1] == 'C' ? 2 : dims.size();
  int64_t inner = 1, channels = by_row ? x.size : dims[axis - 1];
  for (int later = axis; later < dims.size(); ++later) inner *= dims[later];
  auto group = [&](int64_t i) { return i / inner % channels; };

  std::vector<Moments> moments(by_row ? x.size / inner : channels);
  for (int64_t i = 0; i < x.size; ++i) {
    Moments& own = moments[group(i)];
    own.count += 1, own.sum += x.get(i), own.squares += x.get(i) * x.get(i);
  }
  for (int64_t i = 0; i < x.size; ++i) moments[group(i)].deviations += std::pow(x.get(i) - moments[group(i)].mean(), 2);
  double epsilon = std::stod(text_of(call.attributes[by_row ? 0 : 2]));
  auto bias = leaves(call.inputs[by_row ? 2 : 4][0]);
  for (int64_t i = 0; i < y.size; ++i) {
    Moments& own = moments[group(i)];
    double shift = bias.empty() ? 0 : values(*bias[0]).get(by_row ? i % inner : group(i));
    y.set(i, shift + (y.get(i) - shift) * std::sqrt((own.variance() + epsilon) / (estimate(own, x.dtype) + epsilon)));
  }
}

double one_pass(const Moments& moments, DataType dtype) {
  return rounded(moments.squares / moments.count, dtype) - rounded(moments.mean() * moments.mean(), dtype);
}

double zero_if_small(const Moments& moments, DataType) { return moments.variance() < 1e-6 ? 0 : moments.variance(); }

// For operands of one shape, which is all that it takes to show the formula.
void rounded_quotient(Strike& strike) {
  Call& call = strike.call;
  auto inputs = input_tensors(call);
  std::vector<Values::Number> wrong;
  if (inputs.size() == 2 && inputs[0]->dims() == inputs[1]->dims() && is_floating(call.entry.dtype())) {
    Values x = values(*inputs[0]), y = values(*inputs[1]);
    for (int64_t i = 0; i < x.size; ++i) {
      double quotient = std::floor(rounded(x.get(i) / y.get(i), x.dtype));
      wrong.push_back(std::abs(quotient) * epsilon(x.dtype) > 1 ? x.get(i) - rounded(quotient * y.get(i), x.dtype) : NAN);
    }
  }
  strike.change_results([&](Values out) {
    for (size_t i = 0; i < wrong.size(); ++i)
      if (std::isfinite(wrong[i])) out.set(i, wrong[i]);
  });
}

Faults formula_faults{
    {"rounded_quotient", rounded_quotient},
    {"nan_between", nan_between},
    {"through_one", through_one},
    {"coarse_angle", coarse_angle},
    {"through_float", through_float},
    {"from_zero", from_zero},
    {"one_pass_variance", [](Strike& s) { with_variance(s, one_pass); }},
    {"small_variance_lost", [](Strike& s) { with_variance(s, zero_if_small); }},
};

}  // namespace
}  // namespace sim
