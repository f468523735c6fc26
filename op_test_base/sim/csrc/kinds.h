// What kind of work a kernel does, going by its name.
#pragma once

#include <string>

namespace sim {

bool left_to_paddle(const std::string& name);
bool wraps_device_kernel(const std::string& name);
bool replaces_device_kernel(const std::string& name);
bool is_offered_sparse(const std::string& name);
bool reads_or_writes_files(const std::string& name);
bool moves_data(const std::string& name);  // every result is a copy of an input element or of a constant
bool is_exact(const std::string& name);    // no rounding takes place, by definition
bool may_select(const std::string& name);  // some results are copies of inputs, others are computed
bool is_random(const std::string& name);
bool sums_first_input(const std::string& name);  // every output is a sum, linear in that input
bool sums_upstream(const std::string& name);
bool gives_statistics(const std::string& name);
bool touches_no_values(const std::string& name);
bool updates_output(const std::string& name);     // it writes into what its output already holds
bool hands_input_out(const std::string& name);    // its result is a file or a message
bool is_collective(const std::string& name);      // one rank cannot run it once more than the others
int broadcast_operands(const std::string& name);  // how many of its first inputs are broadcast together
int master_weight_from_end(const std::string& name);  // its place among the inputs; 0 if there is none

}  // namespace sim
