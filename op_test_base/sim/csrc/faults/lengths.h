// What the trace keeps of a call's sizes.
#pragma once

#include "call.h"

namespace sim {

// Raises `longest`, by axis, to the lengths of the call's first input.
void add_lengths(const Call& call, std::map<int, int64_t>& longest);

}  // namespace sim
