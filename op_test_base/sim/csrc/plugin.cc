// The plugin's entry point and its runtime: cards, streams, events and memory, all on the host.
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

#include "paddle/phi/backends/device_ext.h"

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
  free(block);
  return C_SUCCESS;
}

C_Status move_bytes(void* to, const void* from, size_t size) {
  memmove(to, from, size);
  return C_SUCCESS;
}

void install_memory(C_DeviceInterface& d) {
  d.device_memory_allocate = d.host_memory_allocate = d.unified_memory_allocate = allocate;
  d.device_memory_deallocate = d.host_memory_deallocate = d.unified_memory_deallocate = release;
  d.device_memory_set = [](C_Device, void* block, unsigned char value, size_t size) {
    memset(block, value, size);
    return C_SUCCESS;
  };
  d.memory_copy_h2d = d.memory_copy_d2h =
      d.memory_copy_d2d = [](C_Device, auto... copy) { return move_bytes(copy...); };
  d.memory_copy_p2p = [](C_Device, C_Device, auto... copy) { return move_bytes(copy...); };
  d.async_memory_copy_h2d = d.async_memory_copy_d2h =
      d.async_memory_copy_d2d = [](C_Device, C_Stream, auto... copy) { return move_bytes(copy...); };
  d.async_memory_copy_p2p = [](C_Device, C_Device, C_Stream, auto... copy) { return move_bytes(copy...); };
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

// Work is done by the time it is queued, so streams and events have nothing to wait for.
void install_streams(C_DeviceInterface& d) {
  auto done = [](auto...) { return C_SUCCESS; };
  d.create_stream = [](C_Device, C_Stream* stream) {
    *stream = static_cast<C_Stream>(malloc(1));
    return C_SUCCESS;
  };
  d.create_event = [](C_Device, C_Event* event) {
    *event = static_cast<C_Event>(malloc(1));
    return C_SUCCESS;
  };
  d.destroy_stream = [](C_Device device, C_Stream stream) { return release(device, stream, 1); };
  d.destroy_event = [](C_Device device, C_Event event) { return release(device, event, 1); };
  d.stream_add_callback = [](C_Device device, C_Stream stream, C_Callback callback, void* data) {
    C_Status status = C_SUCCESS;
    callback(device, stream, data, &status);
    return status;
  };
  d.query_stream = d.synchronize_stream = done;
  d.query_event = d.synchronize_event = done;
  d.record_event = d.stream_wait_event = done;
  d.synchronize_device = d.init_device = d.deinit_device = done;
  d.initialize = d.finalize = done;
}

void install_cards(C_DeviceInterface& d) {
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
  sim::install_streams(device);
  sim::install_memory(device);
  for (auto install : sim::extensions()) install(device);
  sim::drop_callbacks(device);
  sim::register_kernels();
  sim::refuse_unmatched_drops();
  sim::configure_from_environment();
}
