// What any source file of the plugin may use without Paddle's C++ headers.
#pragma once

#include <set>
#include <string>
#include <vector>

struct C_DeviceInterface;

namespace sim {

// A static Extension is run as the plugin loads, before its kernels are registered:
//   static sim::Extension collectives([](C_DeviceInterface& device) { device.xccl_send = send; });
struct Extension {
  explicit Extension(void (*install)(C_DeviceInterface&));
};

std::set<std::string>& callback_names();            // the runtime's callbacks that take faults as kernels do
std::string fault_in(const std::string& callback);  // the name of the fault planted there, or empty
int current_card();
std::string environment(const char* name);
std::vector<std::string> split(const std::string& text, char separator);
[[noreturn]] void refuse(const std::string& reason);  // a bad setting: print it, exit with status 2
void configure_from_environment();
void register_kernels();

// callbacks.cc
bool is_missing_wait(const std::string& fault);  // those are for callbacks alone
void explain_error(const std::string& name);
void crash_in_thread();

// without.cc
bool is_dropped(const std::string& name);
void drop_callbacks(C_DeviceInterface& device);
void refuse_unmatched_drops();

}  // namespace sim
