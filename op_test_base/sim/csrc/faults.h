// The faults that can be planted in a kernel, and the conditions under which they strike.
#pragma once

#include <deque>
#include <set>

#include "call.h"

namespace sim {

// What a planted fault remembers between calls.
struct Memo {
  std::set<std::string> seen;
  std::map<std::string, std::vector<std::string>> results;
  std::map<std::string, std::vector<phi::Attribute>> attributes;
  int64_t strikes = 0;
};

// One faulty call. The fault runs the kernel itself, so it can act before and after.
struct Strike {
  Call& call;
  Memo& memo;
  int only_output;  // -1 for all

  std::vector<DenseTensor*> results() const;  // the outputs to damage, each with memory of its own
};

using Fault = void (*)(Strike&);
const std::map<std::string, Fault>& faults();

// The device's sticky error: once set, every kernel fails.
extern std::atomic<bool> device_lost;

// triggers.cc
bool is_trigger(const std::string& name);
std::set<std::string> triggers_met(const Call& call, Memo& memo);
std::string shapes_of(const Call& call);
std::vector<DenseTensor*> input_tensors(const Call& call);

}  // namespace sim
