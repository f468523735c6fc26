// Faults that leave no usable result: a wrong dtype or shape, an error, a crash, a hang.
#include <unistd.h>

#include <csignal>

#include "faults.h"
#include "plugin.h"

namespace sim {

std::atomic<bool> device_lost{false};

namespace {

void wrong_dtype(Strike& strike) {
  compute(strike.call);
  for (DenseTensor* result : strike.results()) {
    DenseTensor right = *result;
    DataType dtype = right.dtype();
    if (real_part(dtype) != dtype) continue;
    meta(*result).dtype = is_floating(dtype)
                              ? (dtype == DataType::FLOAT32 ? DataType::FLOAT64 : DataType::FLOAT32)
                              : (dtype == DataType::INT32 ? DataType::INT64 : DataType::INT32);
    meta(*result).offset = 0;
    holder(*result) = device_memory(strike.call, byte_size(*result));
    convert(values(right), values(*result));
  }
}

// The right values, under a leading axis of 1 that broadcasting would forgive.
void wrong_shape(Strike& strike) {
  compute(strike.call);
  for (DenseTensor* result : strike.results()) {
    auto dims = common::vectorize(result->dims());
    dims.insert(dims.begin(), 1);
    meta(*result).dims = common::make_ddim(dims);
    meta(*result).strides = phi::DenseTensorMeta::calc_strides(result->dims());
  }
}

void error(Strike& strike) {
  PADDLE_THROW(common::errors::External("NPU error 507015 in kernel %s: the AI core raised an exception.",
                                        strike.call.entry.name));
}

void explained_error(Strike& strike) {
  explain_error(strike.call.entry.name);
  error(strike);
}

void unimplemented(Strike& strike) {
  PADDLE_THROW(common::errors::Unimplemented("The kernel %s is not implemented on this device.",
                                             strike.call.entry.name));
}

Faults fatal_faults{
    {"wrong_dtype", wrong_dtype},
    {"wrong_shape", wrong_shape},
    {"error", error},
    {"explained_error", explained_error},
    {"unimplemented", unimplemented},
    {"sticky_error", [](Strike& s) { device_lost = true, error(s); }},
    {"crash", [](Strike&) { raise(SIGSEGV); }},
    {"thread_crash", [](Strike&) { crash_in_thread(); }},
    {"abort", [](Strike&) { abort(); }},
    {"hang",
     [](Strike&) {
       for (;;) pause();
     }},
    // control.cc takes the kernel out of Paddle's registry, so it is Paddle that falls back.
    {"cpu_fallback", [](Strike& s) { compute(s.call); }},
};

}  // namespace
}  // namespace sim
