// What the runtime's callbacks share. Their faults are planted like a kernel's: xccl_all_reduce:last_element.
#pragma once

#include <initializer_list>
#include <vector>

#include "paddle/phi/backends/device_ext.h"
#include "values.h"

namespace sim {

void accept_faults_in(std::initializer_list<const char*> callbacks);

// What a callback returns once it has done its work and written `result`.
C_Status finish(const char* callback, Values result = {nullptr, 0, DataType::UINT8});

// xccl.cc: all_reduce for a kernel, over the first communicator that has every rank. False if it failed.
bool add_over_ranks(std::vector<double>& sums);

}  // namespace sim
