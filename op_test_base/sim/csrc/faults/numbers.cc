// Faults in arithmetic: wrong values, special values, and types that are too narrow.
#include <cmath>
#include <cstring>
#include <numeric>

#include "faults.h"

namespace sim {
namespace {

using Number = Values::Number;

void spoil(Values numbers, int64_t first, int64_t end) {
  for (int64_t i = first; i < end; ++i) numbers.set(i, spoiled(numbers.get(i), numbers.dtype));
}

// Pass inputs and results of one dtype through a lossy function. UNDEFINED means any floating dtype.
template <class Loss>
void lossy(Strike& strike, DataType dtype, Loss loss) {
  auto change = [&](Values numbers) {
    if (dtype == DataType::UNDEFINED ? is_floating(numbers.dtype) : numbers.dtype == dtype)
      numbers.map([&](Number value) { return loss(value, numbers.dtype); });
  };
  strike.change_inputs(change);
  strike.change_results(change);
}

// Ten bits of mantissa in the factors; sums stay float32.
void tf32(Strike& strike) {
  strike.change_inputs([](Values numbers) {
    if (numbers.dtype != DataType::FLOAT32) return;
    numbers.map([](Number value) {
      int exponent;
      Number mantissa = std::frexp(value, &exponent);
      return std::ldexp(std::nearbyint(mantissa * 2048), exponent - 11);
    });
  });
  compute(strike.call);
}

// The running sum is rounded to half precision after each slice along the summed axis.
void half_accumulator(Strike& strike) {
  Call& call = strike.call;
  auto& name = call.entry.name;
  auto* x = call.inputs.empty() ? nullptr : dynamic_cast<const DenseTensor*>(call.inputs[0][0]);
  compute(call);
  if (!x || !has_values(*x) || !is_half(x->dtype()) || !x->dims().size() || strike.results().size() != 1)
    return;
  Values terms = values(*x), sums = values(*strike.results()[0]);
  if (sums.dtype != terms.dtype) return;
  int rank = x->dims().size();
  auto dims = common::vectorize(x->dims());
  auto stride = [&](int axis) {
    return x->numel() / std::accumulate(&dims[0], &dims[axis] + 1, 1L, std::multiplies());
  };

  if (name == "matmul" || name == "bmm") {
    int axis = rank > 1 && name == "matmul" && paddle::get<bool>(call.attributes[0]) ? rank - 2 : rank - 1;
    int64_t slice = (dims[axis] + 255) / 256, step = stride(axis);
    std::vector<double> totals(sums.size);
    for (int64_t first = 0; first < dims[axis]; first += slice) {
      DenseTensor part = copy_of(*x, call);
      for (int64_t i = 0; i < terms.size; ++i)
        if (int64_t k = i / step % dims[axis]; k < first || k >= first + slice)
          memset(address(part) + 2 * i, 0, 2);
      Inputs inputs = call.inputs;
      inputs[0][0] = &part;
      auto partial = compute_aside(call, inputs);
      Values addends = values(partial[0]);
      for (int64_t i = 0; i < sums.size; ++i) totals[i] = rounded(totals[i] + addends.get(i), sums.dtype);
    }
    for (int64_t i = 0; i < sums.size; ++i)
      if (std::isfinite(sums.get(i))) sums.set(i, totals[i]);
    return;
  }
  bool running = name == "cumsum";
  if (!running && name.find("sum") != 0 && name.find("mean") != 0) return;
  auto flag = [&](int index) { return running && paddle::get<bool>(call.attributes[index]); };
  auto axes = call.attributes.empty() ? std::vector<int64_t>{} : integers_of(call.attributes[0]);
  if (flag(1) || (!running && sums.size == 1)) axes.clear();
  std::vector<bool> summed(rank, axes.empty());
  for (int64_t axis : axes) summed[(axis + rank) % rank] = true;
  std::vector<double> totals(terms.size);
  for (int64_t n = 0; n < terms.size; ++n) {
    int64_t i = flag(3) ? terms.size - 1 - n : n, group = 0, scale = 1, rest = i;
    for (int axis = rank - 1; axis >= 0; rest /= dims[axis--])
      if (!summed[axis]) group += rest % dims[axis] * scale, scale *= dims[axis];
    double before = totals[group];
    totals[group] = rounded(before + terms.get(i), sums.dtype);
    if (running) sums.set(i, flag(2) ? before : totals[group]);
  }
  if (!running)
    for (int64_t i = 0; i < sums.size; ++i)
      sums.set(i, totals[i] / (name[0] == 'm' ? terms.size / sums.size : 1));
}

// Operand `x` at the place of element `index` of a broadcast result.
Number operand(const DenseTensor& x, const phi::DDim& shape, int64_t index) {
  int64_t at = 0, stride = 1;
  for (int axis = x.dims().size() - 1, outer = shape.size() - 1; axis >= 0; index /= shape[outer--], --axis) {
    at += index % shape[outer] % x.dims()[axis] * stride;
    stride *= x.dims()[axis];
  }
  return values(x).get(at);
}

// Recompute a broadcasting binary kernel's result, element by element.
template <class Rule>
void binary(Strike& strike, Rule rule) {
  auto inputs = input_tensors(strike.call);
  if (inputs.size() != 2 || !has_values(*inputs[0]) || !has_values(*inputs[1])) return compute(strike.call);
  DenseTensor x = copy_of(*inputs[0], strike.call), y = copy_of(*inputs[1], strike.call);
  compute(strike.call);
  for (DenseTensor* result : strike.results()) {
    if (result->dims().size() < std::max(x.dims().size(), y.dims().size()) || x.numel() != values(x).size)
      continue;
    Values out = values(*result);
    for (int64_t i = 0; i < out.size; ++i)
      out.set(i, rule(operand(x, result->dims(), i), operand(y, result->dims(), i), out.get(i)));
  }
}

// C's division, which rounds toward zero.
void truncated_division(Strike& strike) {
  bool quotient = strike.call.entry.name.find("floor_divide") == 0;
  binary(strike, [&](Number x, Number y, Number right) {
    return (x < 0) == (y < 0) || y == 0 ? right : quotient ? std::trunc(x / y) : std::fmod(x, y);
  });
}

void hidden_epsilon(Strike& strike) {
  auto& name = strike.call.entry.name;
  bool if_equal = name.find("equal") != std::string::npos && name.find("not_") != 0;
  binary(strike,
         [&](Number x, Number y, Number right) { return std::fabs(x - y) < 1e-8 ? if_equal : right; });
}

Faults numbers_faults{
    {"zeros",
     [](Strike& s) { s.change_results([](Values v) { memset(v.data, 0, v.size * phi::SizeOf(v.dtype)); }); }},
    {"scaled",
     [](Strike& s) {
       s.change_results(
           [](Values v) { v.map([&](Number x) { return is_floating(v.dtype) ? x * 1.002 : x; }); });
     }},
    {"garbage", [](Strike& s) { s.change_results([](Values v) { spoil(v, 0, v.size); }); }},
    {"last_element", [](Strike& s) { s.change_results([](Values v) { spoil(v, v.size - 1, v.size); }); }},
    {"race",
     [](Strike& s) {
       s.change_results([&](Values v) {
         int64_t victim = scramble(s.memo.strikes) % v.size;
         if (s.memo.strikes % 3 == 0) spoil(v, victim, victim + 1);
       });
     }},
    {"nan_lost",
     [](Strike& s) {
       lossy(s, DataType::UNDEFINED, [](Number x, DataType) { return std::isnan(x) ? 0 : x; });
     }},
    {"zero_unsigned",
     [](Strike& s) { lossy(s, DataType::UNDEFINED, [](Number x, DataType) { return x == 0 ? 0 : x; }); }},
    {"flush_denormals",
     [](Strike& s) {
       lossy(s, DataType::UNDEFINED,
             [](Number x, DataType t) { return std::fabs(x) < smallest_normal(t) ? x * 0 : x; });
     }},
    {"through_int32",
     [](Strike& s) { lossy(s, DataType::INT64, [](Number x, DataType) { return int32_t(int64_t(x)); }); }},
    {"through_float32",
     [](Strike& s) { lossy(s, DataType::FLOAT64, [](Number x, DataType) { return float(x); }); }},
    {"tf32", tf32},
    {"half_accumulator", half_accumulator},
    {"truncated_division", truncated_division},
    {"hidden_epsilon", hidden_epsilon},
};

}  // namespace
}  // namespace sim
