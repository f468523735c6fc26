// What any source file of the plugin may use without Paddle's C++ headers.
#pragma once

#include <string>
#include <vector>

struct C_DeviceInterface;

namespace sim {

// A static Extension is run as the plugin loads, before its kernels are registered:
//   static sim::Extension collectives([](C_DeviceInterface& device) { device.xccl_send = send; });
struct Extension {
  explicit Extension(void (*install)(C_DeviceInterface&));
};

int current_card();
std::string environment(const char* name);
std::vector<std::string> split(const std::string& text, char separator);
[[noreturn]] void refuse(const std::string& reason);  // a bad setting: print it, exit with status 2
void configure_from_environment();
void register_kernels();

}  // namespace sim
