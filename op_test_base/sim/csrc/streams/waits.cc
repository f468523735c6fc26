// The runtime's streams and events, and the faults in which they do not wait.
#include <mutex>
#include <set>

#include "plugin.h"
#include "streams.h"

namespace sim {
namespace {

auto& streams_mutex = *new std::mutex;
auto& live_streams = *new std::set<C_Stream>;

void wait_for_stream(C_Stream stream) {
  if (stream) host_waits(stream->queued);
}

void install_stream_callbacks(C_DeviceInterface& d) {
  d.create_stream = [](C_Device device, C_Stream* stream) {
    std::lock_guard lock(streams_mutex);
    live_streams.insert(*stream = new C_Stream_st{device->id});
    return C_SUCCESS;
  };
  d.destroy_stream = [](C_Device, C_Stream stream) {
    wait_for_stream(stream);
    std::lock_guard lock(streams_mutex);
    if (live_streams.erase(stream)) delete stream;
    return C_SUCCESS;
  };
  d.stream_add_callback = [](C_Device device, C_Stream stream, C_Callback callback, void* data) {
    when_done(stream, [=] {
      C_Status status = C_SUCCESS;
      callback(device, stream, data, &status);
    });
    return C_SUCCESS;
  };
  d.synchronize_stream = [](C_Device, C_Stream stream) {
    if (fault_in("synchronize_stream") != "no_wait") wait_for_stream(stream);
    return C_SUCCESS;
  };
  d.query_stream = [](C_Device, C_Stream stream) {
    return !stream || fault_in("query_stream") == "always_ready" || poll(stream->queued) ? C_SUCCESS
                                                                                         : C_FAILED;
  };
  d.synchronize_device = [](C_Device device) {
    if (fault_in("synchronize_device") != "no_wait") wait_for_card(device->id);
    return C_SUCCESS;
  };
}

void install_event_callbacks(C_DeviceInterface& d) {
  d.create_event = [](C_Device, C_Event* event) { return *event = new C_Event_st, C_SUCCESS; };
  d.destroy_event = [](C_Device, C_Event event) { return delete event, C_SUCCESS; };
  d.record_event = [](C_Device, C_Stream stream, C_Event event) {
    if (fault_in("record_event") != "no_record") record(stream, event->recorded);
    return C_SUCCESS;
  };
  d.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    if (fault_in("stream_wait_event") != "no_wait") stream_waits(stream, event->recorded);
    return C_SUCCESS;
  };
  d.synchronize_event = [](C_Device, C_Event event) {
    if (fault_in("synchronize_event") != "no_wait") host_waits(event->recorded);
    return C_SUCCESS;
  };
  d.query_event = [](C_Device, C_Event event) {
    return fault_in("query_event") == "always_ready" || poll(event->recorded) ? C_SUCCESS : C_FAILED;
  };
}

}  // namespace

void wait_for_card(int card) {
  C_Stream_st all{card};
  {
    std::lock_guard lock(streams_mutex);
    for (C_Stream stream : live_streams)
      if (stream->card == card) stream_waits(&all, stream->queued);
  }
  host_waits(all.queued);
}

void install_waits(C_DeviceInterface& device) {
  install_stream_callbacks(device);
  install_event_callbacks(device);
}

}  // namespace sim
