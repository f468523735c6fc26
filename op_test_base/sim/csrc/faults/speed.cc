// Faults that give the right results late.
#include "clock.h"
#include "faults.h"
#include "streams.h"

namespace sim {
namespace {

double argument_of(const Strike& strike) { return atof(strike.argument.c_str()); }

void delay(Strike& strike) {
  compute(strike.call);
  occupy(stream_of(strike.call), now(), argument_of(strike) * 1e-6);
}

void slower(Strike& strike) {
  double start = now();
  compute(strike.call);
  occupy(stream_of(strike.call), now(), (now() - start) * (argument_of(strike) - 1));
}

void cliff(Strike& strike) {
  auto tensors = input_tensors(strike.call);
  if (tensors.empty()) tensors = output_tensors(strike.call);
  int rank = tensors.empty() ? 0 : tensors[0]->dims().size();
  if (rank > 0 && tensors[0]->dims()[rank - 1] % 16) slower(strike);
  else compute(strike.call);
}

void needless_wait(Strike& strike) {
  delay(strike);
  wait_for_card(strike.call.device.GetPlace().GetDeviceId());
}

void compile(Strike& strike) {
  if (strike.memo.compiled
          .insert(shapes_of(input_tensors(strike.call)) + shapes_of(output_tensors(strike.call)))
          .second)
    sleep_until(now() + argument_of(strike));
  compute(strike.call);
}

Faults speed_faults{
    {"delay", delay},     {"slower", slower}, {"cliff", cliff}, {"needless_wait", needless_wait},
    {"compile", compile},
};

}  // namespace
}  // namespace sim
