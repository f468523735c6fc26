// The runtime's copies, and the faults in which they run too early or too late.
//
// As on real cards, a blocking copy waits for no stream: Paddle waits for the current one first. Host
// memory is pageable, so an asynchronous copy from it is staged, and one to it is done when it returns.
#include <sys/mman.h>
#include <unistd.h>

#include "plugin.h"
#include "streams.h"

namespace sim {
namespace {

C_Status copy_on_device(C_Stream reader, C_Stream writer, void* to, const void* from, size_t size) {
  auto stale = stale_bytes(reader, from, size);
  note_write(writer, to, size, writer ? bytes_before(to, size) : "");
  memmove(to, stale ? stale->data() : from, size);
  return C_SUCCESS;
}

C_Status copy_to_host(C_Stream stream, void* to, const void* from, size_t size) {
  if (stream) host_waits(stream->queued);
  auto stale = stale_bytes(kHost, from, size);
  memmove(to, stale ? stale->data() : from, size);
  return C_SUCCESS;
}

bool is_mapped(const void* data, size_t size) {
  size_t into_page = reinterpret_cast<uintptr_t>(data) % getpagesize();
  return !msync(const_cast<char*>(static_cast<const char*>(data)) - into_page, into_page + size, MS_ASYNC);
}

// The staging buffer is taken back too soon, so a copy that is still queued sends the next one's bytes.
void reuse_staging_buffer(uint64_t number, void* to, const void* from, size_t size) {
  thread_local struct {
    uint64_t number;
    void* to;
    size_t size;
  } last;
  if (is_latest_pending_write(last.number, last.to, last.size))
    memmove(last.to, from, std::min(size, last.size));
  last = {number, to, size};
}

C_Status copy_from_host(const char* callback, C_Stream stream, void* to, const void* from, size_t size) {
  uint64_t number = note_write(stream, to, size, stream ? bytes_before(to, size) : "");
  std::string fault = fault_in(callback);
  if (fault == "scratch_freed") reuse_staging_buffer(number, to, from, size);
  if (fault != "late_read") memmove(to, from, size);
  else before_next_work([=] { is_mapped(from, size) ? memmove(to, from, size) : memset(to, 0xff, size); });
  return C_SUCCESS;
}

}  // namespace

C_Stream reader_for(const char* callback, C_Stream stream) {
  return fault_in(callback) == "unordered" ? kHost : stream;
}

void install_copies(C_DeviceInterface& d) {
  d.device_memory_set = [](C_Device, void* block, unsigned char value, size_t size) {
    forget_writes(block, size);
    memset(block, value, size);
    return C_SUCCESS;
  };
  d.memory_copy_h2d = [](C_Device, auto... copy) {
    return copy_from_host("memory_copy_h2d", kHost, copy...);
  };
  d.memory_copy_d2h = [](C_Device, auto... copy) { return copy_to_host(kHost, copy...); };
  d.memory_copy_d2d = [](C_Device, auto... copy) { return copy_on_device(kHost, kHost, copy...); };
  d.memory_copy_p2p = [](C_Device, C_Device, auto... copy) { return copy_on_device(kHost, kHost, copy...); };
  d.async_memory_copy_h2d = [](C_Device, C_Stream stream, auto... copy) {
    return copy_from_host("async_memory_copy_h2d", stream, copy...);
  };
  d.async_memory_copy_d2h = [](C_Device, C_Stream stream, auto... copy) {
    return copy_to_host(reader_for("async_memory_copy_d2h", stream), copy...);
  };
  d.async_memory_copy_d2d = [](C_Device, C_Stream stream, auto... copy) {
    return copy_on_device(reader_for("async_memory_copy_d2d", stream), stream, copy...);
  };
  d.async_memory_copy_p2p = [](C_Device, C_Device, C_Stream stream, auto... copy) {
    return copy_on_device(stream, stream, copy...);
  };
}

}  // namespace sim
