#include "faults.h"

#include <unistd.h>

#include <csignal>
#include <cstring>

namespace sim {

std::atomic<bool> device_lost{false};

std::vector<DenseTensor*> Strike::results() const {
  std::vector<DenseTensor*> found;
  for (size_t i = 0; i < call.outputs.size(); ++i)
    for (auto* output : call.outputs[i])
      for (DenseTensor* leaf : leaves(output))
        if (has_values(*leaf) && (only_output < 0 || size_t(only_output) == i)) found.push_back(leaf);
  return found;
}

namespace {

template <class Change>
void after(Strike& strike, Change change) {
  compute(strike.call);
  for (DenseTensor* result : strike.results()) change(values(*result));
}

void device_error(Strike& strike) {
  PADDLE_THROW(common::errors::External("NPU error 507015 in kernel %s: the AI core raised an exception.",
                                        strike.call.entry.name));
}

}  // namespace

const std::map<std::string, Fault>& faults() {
  static const std::map<std::string, Fault> table = {
      {"zeros", [](Strike& s) { after(s, [](Values v) { for (int64_t i = 0; i < v.size; ++i) v.set(i, 0); }); }},
      {"scaled", [](Strike& s) { after(s, [](Values v) { if (is_floating(v.dtype)) for (int64_t i = 0; i < v.size; ++i) v.set(i, v.get(i) * 1.002); }); }},
      {"last_element", [](Strike& s) { after(s, [](Values v) { auto x = v.get(v.size - 1); v.set(v.size - 1, v.dtype == DataType::BOOL ? !x : x + 1 + std::fabs(x) / 2); }); }},
      {"crash", [](Strike&) { raise(SIGSEGV); }},
      {"abort", [](Strike&) { abort(); }},
      {"hang", [](Strike&) { for (;;) pause(); }},
      {"error", device_error},
      {"sticky_error", [](Strike& s) { device_lost = true; device_error(s); }},
      {"cpu_fallback", [](Strike& s) { compute(s.call); }},
  };
  return table;
}

}  // namespace sim
