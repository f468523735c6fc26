// Bytes between the ranks of a communicator, for the kernels that talk to each other. xccl.cc moves them.
#pragma once

#include <string>
#include <vector>

#include "paddle/phi/backends/device_ext.h"

namespace sim {

// Rank r gets `parts[r]`. Returns what each rank has given to this one.
std::vector<std::string> trade(C_CCLComm comm, const std::vector<std::string>& parts);
void send_message(C_CCLComm comm, size_t to, const std::string& message);
std::string receive_message(C_CCLComm comm, size_t from);

}  // namespace sim
