// The plugin's entry point and its cards and their memory, all on the host.
#include "plugin.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <sstream>
#include <tuple>

#include "streams.h"

namespace sim {
namespace {

// Spare bytes after each block, so that a planted overrun harms tensors and never the C heap.
constexpr size_t kSlack = 1024;
constexpr size_t kLargeBlock = 64 << 20;

size_t cards, min_chunk, padding, driver_version, runtime_version;
thread_local int card = 0;

auto& extensions() {
  static std::vector<void (*)(C_DeviceInterface&)> list;
  return list;
}

size_t host_memory(const std::string& field) {
  std::ifstream file("/proc/meminfo");
  std::string name;
  size_t kilobytes;
  while (file >> name >> kilobytes) {
    if (name == field) return kilobytes << 10;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return 0;
}

constexpr size_t kReserve = size_t(1) << 30;  // for the host's own use
std::atomic<size_t> granted;                  // bytes in large blocks

// Linux does not count the pages that nobody has touched yet.
size_t free_memory() {
  static const size_t at_start = host_memory("MemAvailable:");
  return std::max(std::min(host_memory("MemAvailable:"), at_start - granted), kReserve) - kReserve;
}

C_Status allocate(const C_Device, void** block, size_t size) {
  // Linux would grant the request and kill the process later.
  if (size > kLargeBlock && size > free_memory()) return C_FAILED;
  if (posix_memalign(block, min_chunk, size + kSlack)) return C_FAILED;
  if (size > kLargeBlock) granted += size;
  return C_SUCCESS;
}

C_Status release(const C_Device, void* block, size_t size) {
  if (size > kLargeBlock) granted -= size;
  forget_writes(block, size);
  free(block);
  return C_SUCCESS;
}

void install_memory(C_DeviceInterface& d) {
  d.device_memory_allocate = d.host_memory_allocate = d.unified_memory_allocate = allocate;
  d.device_memory_deallocate = d.host_memory_deallocate = d.unified_memory_deallocate = release;
  d.device_memory_stats = [](C_Device, size_t* total, size_t* available) {
    *total = host_memory("MemTotal:");
    *available = free_memory();
    return C_SUCCESS;
  };
  d.device_min_chunk_size = [](C_Device, size_t* size) {
    *size = min_chunk;
    return C_SUCCESS;
  };
  d.device_extra_padding_size = [](C_Device, size_t* size) {
    *size = padding;
    return C_SUCCESS;
  };
}

void install_cards(C_DeviceInterface& d) {
  d.initialize = d.finalize = [] { return C_SUCCESS; };
  d.init_device = d.deinit_device = [](C_Device) { return C_SUCCESS; };
  d.set_device = [](C_Device device) {
    if (device->id < 0 || size_t(device->id) >= cards) return C_ERROR;
    card = device->id;
    return C_SUCCESS;
  };
  d.get_device = [](C_Device device) {
    device->id = card;
    return C_SUCCESS;
  };
  d.get_device_count = [](size_t* count) {
    *count = cards;
    return C_SUCCESS;
  };
  d.get_device_list = [](size_t* list) {
    for (size_t i = 0; i < cards; ++i) list[i] = i;
    return C_SUCCESS;
  };
  // Paddle 3.0 passes no device to these.
  d.get_driver_version = [](auto... arguments) {
    return *std::get<size_t*>(std::tuple(arguments...)) = driver_version, C_SUCCESS;
  };
  d.get_runtime_version = [](auto... arguments) {
    return *std::get<size_t*>(std::tuple(arguments...)) = runtime_version, C_SUCCESS;
  };
}

size_t number(const char* setting, size_t otherwise) {
  auto words = split(environment(setting), ' ');
  return words.empty() ? otherwise : atoll(words[0].c_str());
}

void read_settings() {
  cards = number("NPU_SIM_CARDS", 2);
  min_chunk = number("NPU_SIM_MIN_CHUNK", 64);
  padding = number("NPU_SIM_PADDING", 0);
  driver_version = number("NPU_SIM_DRIVER_VERSION", 1000);
  runtime_version = number("NPU_SIM_RUNTIME_VERSION", 1000);
}

}  // namespace

Extension::Extension(void (*install)(C_DeviceInterface&)) { extensions().push_back(install); }

std::set<std::string>& callback_names() {
  static std::set<std::string> names;
  return names;
}

int current_card() { return card; }

std::string environment(const char* name) {
  const char* text = getenv(name);
  return text ? text : "";
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    size_t first = part.find_first_not_of(" \t\r\n"), last = part.find_last_not_of(" \t\r\n");
    if (first != std::string::npos) parts.push_back(part.substr(first, last - first + 1));
  }
  return parts;
}

void refuse(const std::string& reason) {
  fprintf(stderr, "simulated NPU: %s\n", reason.c_str());
  _exit(2);
}

}  // namespace sim

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("npu");
  params->sub_device_type = const_cast<char*>("simulated");
  sim::read_settings();
  C_DeviceInterface& device = *params->interface;
  sim::install_cards(device);
  sim::install_waits(device);
  sim::install_copies(device);
  sim::install_memory(device);
  for (auto install : sim::extensions()) install(device);
  sim::drop_callbacks(device);
  // A plugin without the means to wait can only be right if it has nothing to wait for.
  if (sim::number("NPU_SIM_ASYNC", 1) && device.create_stream && device.synchronize_stream &&
      device.stream_wait_event)
    sim::work_asynchronously();
  sim::register_kernels();
  sim::refuse_unmatched_drops();
  sim::configure_from_environment();
}
