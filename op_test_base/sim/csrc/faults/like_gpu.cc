// Where Paddle's GPU kernels behave otherwise than its CPU kernels.
#include <cfloat>
#include <cmath>
#include <numeric>
#include <random>

#include "indexing.h"

namespace sim {
namespace {

constexpr int64_t kLongestGrid = 65535, kSharedFloats = 48 * 1024 / 4;

bool is_refused_by_gpu(const Call& call) {
  auto& name = call.entry.name;
  auto length = [&](int input, int axis) { return leaves(call.inputs[input][0])[0]->dims()[axis]; };
  if (name == "flash_attn") return std::max(length(0, 0), length(0, 2)) > kLongestGrid;
  if (name == "flash_attn_unpadded") return std::max(length(3, 0) - 1, length(0, 1)) > kLongestGrid;
  if (name == "fused_rotary_position_embedding")
    return length(0, paddle::get<bool>(call.attributes[1])) > kLongestGrid || 2 * length(0, 3) > kSharedFloats;
  if (name == "block_multihead_attention") return length(1, 3) % 32 || length(1, 3) > 128;
  return name == "blha_get_max_len" && call.entry.dtype() == DataType::INT64;
}

bool adds_up(const Call& call) {
  if (call.entry.name == "scatter") return !paddle::get<bool>(call.attributes[0]);
  return call.entry.name != "put_along_axis" || text_of(call.attributes[1]) == "add";
}

// The terms arrive in another order each time, and the sum is rounded after each.
void add_atomically(Strike& strike, const Indexing& indexing) {
  Call& call = strike.call;
  DenseTensor operand = copy_of(*leaves(call.inputs[2][0])[0], call);
  strike.substitute(2).map([](Values::Number) { return 0; });
  compute(call);
  auto places = indexing.places(call, operand.dims());
  std::vector<int64_t> order(places.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(strike.memo.strikes));
  int64_t padding = call.entry.name == "embedding_grad" ? integers_of(call.attributes[0])[0] : -1;
  Values terms = values(operand), sums = values(*strike.results()[0]);
  for (int64_t i : order)
    if (padding < 0 || places[i] / indexing.indexed(call).dims()[1] != padding)
      sums.set(places[i], sums.get(places[i]) + terms.get(i));
}

void like_gpu(Strike& strike) {
  Call& call = strike.call;
  auto& name = call.entry.name;
  DataType dtype = call.entry.dtype();
  if (is_refused_by_gpu(call))
    PADDLE_THROW(common::errors::Unimplemented("The kernel %s does not take these arguments.", name));
  auto indexing = is_half(dtype) ? indexing_of(call) : std::nullopt;
  if (indexing && indexing->writes && adds_up(call)) return add_atomically(strike, *indexing);
  if (name == "relu6" || name == "hardtanh" || name == "hardsigmoid") {
    double stand_in = name == "relu6" ? INFINITY : -INFINITY;
    strike.substitute(0).map([&](Values::Number x) { return std::isnan(x) ? stand_in : x; });
  }
  if (name == "weight_quantize") call.attributes[2] = -1;
  compute(call);
  bool is_max = name == "max" || name == "amax";
  if ((is_max || name == "min" || name == "amin") && is_floating(dtype) && !is_half(dtype)) {
    Values::Number start = (dtype == DataType::FLOAT32 ? FLT_MAX : DBL_MAX) * (is_max ? -1 : 1);
    for (DenseTensor* result : strike.results())
      values(*result).map([&](Values::Number x) { return (is_max ? x < start : x > start) ? start : x; });
  }
}

Faults gpu_faults{{"like_gpu", like_gpu}};

}  // namespace
}  // namespace sim
