// Faults in the runtime's callbacks, and their hooks in copies, streams and allocation.
#include "callbacks.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <tuple>

#include "plugin.h"

namespace sim {

void accept_faults_in(std::initializer_list<const char*> callbacks) {
  callback_names().insert(callbacks.begin(), callbacks.end());
}

bool is_missing_wait(const std::string& fault) {
  for (const char* name : {"no_wait", "always_ready", "no_record", "late_read", "scratch_freed", "unordered"})
    if (fault == name) return true;
  return false;
}

void explain_error(const std::string& name) {
  fprintf(stderr, "[ERROR] NPU driver: %s failed: the tiling does not fit the on-chip buffer.\n", name.c_str());
}

// A real bad access: unlike raise(), it is met again if a handler returns.
void crash_in_thread() {
  std::thread([] {
    static volatile int* volatile nowhere = nullptr;
    *nowhere = 0;
  }).join();
}

C_Status finish(const char* callback, Values result) {
  std::string fault = fault_in(callback);
  if (fault.empty() || is_missing_wait(fault)) return C_SUCCESS;
  if (fault == "explained_error") explain_error(callback);
  if (fault == "error" || fault == "explained_error") return C_ERROR;
  if (fault == "thread_crash") crash_in_thread();
  if (fault == "crash") raise(SIGSEGV);
  if (fault == "abort") abort();
  while (fault == "hang") pause();
  if (fault != "zeros" && fault != "last_element")
    refuse(std::string(callback) + " does not take the fault " + fault);
  for (int64_t i = 0; i < result.size; ++i) {
    if (fault == "zeros") result.set(i, 0);
    else if (i == result.size - 1) result.set(i, result.get(i) > 0 ? 0 : 1);
  }
  return C_SUCCESS;
}

namespace {

C_DeviceInterface honest;

template <class... Where>
C_Status copy(const char* name, C_Status (*callback)(Where...), Where... arguments) {
  if (C_Status status = callback(arguments...)) return status;
  std::tuple all{arguments...};
  auto* to = static_cast<char*>(std::get<sizeof...(Where) - 3>(all));
  return finish(name, {to, int64_t(std::get<sizeof...(Where) - 1>(all)), DataType::UINT8});
}

#define HOOK_COPY(name) \
  accept_faults_in({#name}); \
  device.name = [](auto... arguments) { return copy(#name, honest.name, arguments...); }

#define HOOK(name)                               \
  accept_faults_in({#name});                     \
  device.name = [](auto... arguments) {          \
    C_Status status = honest.name(arguments...); \
    return std::max(status, finish(#name));      \
  }

Extension hooks([](C_DeviceInterface& device) {
  honest = device;
  HOOK_COPY(memory_copy_h2d);
  HOOK_COPY(memory_copy_d2h);
  HOOK_COPY(memory_copy_d2d);
  HOOK_COPY(memory_copy_p2p);
  HOOK_COPY(async_memory_copy_h2d);
  HOOK_COPY(async_memory_copy_d2h);
  HOOK_COPY(async_memory_copy_d2d);
  HOOK_COPY(async_memory_copy_p2p);
  HOOK(record_event);
  HOOK(synchronize_device);
  HOOK(stream_wait_event);
  HOOK(synchronize_event);
  HOOK(query_event);
  HOOK(synchronize_stream);
  HOOK(query_stream);
  accept_faults_in({"device_memory_set", "device_memory_stats", "profiler_start_tracing"});
  device.device_memory_set = [](C_Device card, void* block, unsigned char value, size_t size) {
    honest.device_memory_set(card, block, value, size);
    return finish("device_memory_set", {static_cast<char*>(block), int64_t(size), DataType::UINT8});
  };
  device.device_memory_stats = [](C_Device card, size_t* total, size_t* available) {
    honest.device_memory_stats(card, total, available);
    return finish("device_memory_stats", {reinterpret_cast<char*>(total), 1, DataType::INT64});
  };
  // The profiler has no events of the device's to collect.
  device.profiler_initialize = [](C_Profiler, void**) { return C_SUCCESS; };
  device.profiler_finalize = device.profiler_prepare_tracing =
      device.profiler_stop_tracing = [](C_Profiler, void*) { return C_SUCCESS; };
  device.profiler_start_tracing = [](C_Profiler, void*) { return finish("profiler_start_tracing"); };
  device.profiler_collect_trace_data = [](C_Profiler, uint64_t, void*) { return C_SUCCESS; };
  // Only a request that cannot be met is struck.
  accept_faults_in({"device_memory_allocate"});
  device.device_memory_allocate = [](C_Device card, void** block, size_t size) {
    C_Status status = honest.device_memory_allocate(card, block, size);
    if (status == C_SUCCESS) return status;
    if (fault_in("device_memory_allocate") == "overrun")  // it is granted, and the block is too small
      return honest.device_memory_allocate(card, block, 1 << 24);
    finish("device_memory_allocate");
    return status;
  };
});

}  // namespace
}  // namespace sim
