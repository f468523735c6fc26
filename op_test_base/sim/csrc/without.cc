// NPU_SIM_WITHOUT: the kernels and callbacks that the plugin goes without.
#include <fnmatch.h>

#include "paddle/phi/backends/device_ext.h"
#include "plugin.h"

namespace sim {
namespace {

struct Pattern {
  std::string text;
  bool matched = false;
};

std::vector<Pattern>& patterns() {
  static auto list = [] {
    std::vector<Pattern> read;
    for (auto& text : split(environment("NPU_SIM_DROPPED"), ',')) read.push_back({text});
    return read;
  }();
  return list;
}

}  // namespace

bool is_dropped(const std::string& name) {
  bool dropped = false;
  for (Pattern& pattern : patterns())
    if (!fnmatch(pattern.text.c_str(), name.c_str(), 0)) dropped = pattern.matched = true;
  return dropped;
}

// Paddle does not load a plugin that lacks one of the other callbacks, so those cannot be dropped.
void drop_callbacks(C_DeviceInterface& device) {
#define OPTIONAL(name) \
  if (is_dropped(#name)) device.name = nullptr, callback_names().erase(#name);
  OPTIONAL(initialize) OPTIONAL(finalize) OPTIONAL(init_device) OPTIONAL(deinit_device)
  OPTIONAL(create_stream) OPTIONAL(destroy_stream) OPTIONAL(query_stream) OPTIONAL(stream_add_callback)
  OPTIONAL(query_event) OPTIONAL(synchronize_stream) OPTIONAL(stream_wait_event)
  OPTIONAL(host_memory_allocate) OPTIONAL(host_memory_deallocate)
  OPTIONAL(unified_memory_allocate) OPTIONAL(unified_memory_deallocate) OPTIONAL(device_memory_set)
  OPTIONAL(memory_copy_h2d) OPTIONAL(memory_copy_d2h) OPTIONAL(memory_copy_d2d) OPTIONAL(memory_copy_p2p)
  OPTIONAL(async_memory_copy_h2d) OPTIONAL(async_memory_copy_d2h)
  OPTIONAL(async_memory_copy_d2d) OPTIONAL(async_memory_copy_p2p)
  OPTIONAL(device_memory_stats) OPTIONAL(device_min_chunk_size) OPTIONAL(device_extra_padding_size)
  OPTIONAL(profiler_initialize) OPTIONAL(profiler_finalize) OPTIONAL(profiler_prepare_tracing)
  OPTIONAL(profiler_start_tracing) OPTIONAL(profiler_stop_tracing) OPTIONAL(profiler_collect_trace_data)
  OPTIONAL(get_driver_version) OPTIONAL(get_runtime_version)
  OPTIONAL(xccl_get_unique_id_size) OPTIONAL(xccl_get_unique_id) OPTIONAL(xccl_comm_init_rank)
  OPTIONAL(xccl_destroy_comm) OPTIONAL(xccl_group_start) OPTIONAL(xccl_group_end)
  OPTIONAL(xccl_all_reduce) OPTIONAL(xccl_reduce) OPTIONAL(xccl_reduce_scatter) OPTIONAL(xccl_broadcast)
  OPTIONAL(xccl_all_gather) OPTIONAL(xccl_all_to_all) OPTIONAL(xccl_send) OPTIONAL(xccl_recv)
#undef OPTIONAL
}

void refuse_unmatched_drops() {
  for (Pattern& pattern : patterns())
    if (!pattern.matched)
      refuse("NPU_SIM_WITHOUT names " + pattern.text + ", but Paddle has no such kernel or optional callback");
}

}  // namespace sim
