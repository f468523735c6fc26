// The runtime of a small plugin with the habits of real cards. It shares no code with the simulator.
//
// A kernel runs only when a wait drains its stream, and a copy drains only its own. One process holds a
// card, and the driver frees it late. TILED_SPOILT names the kernels and callbacks that are wrong.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "paddle/phi/backends/device_ext.h"

struct C_Stream_st {
  std::deque<std::function<void()>> work;
  size_t done = 0;
};

struct C_Event_st {
  C_Stream stream = nullptr;
  size_t after = 0;  // so many pieces of the stream's work
};

namespace tiled {

constexpr int kCards = 2;
constexpr size_t kMemory = size_t(4) << 30;
constexpr double kReleaseSeconds = 0.3;

auto& mutex = *new std::recursive_mutex;
auto& streams = *new std::set<C_Stream>;
int current_card = 0;

std::string setting(const char* name) { return getenv(name) ? getenv(name) : ""; }

bool is_spoilt(const std::string& name) {
  static const std::string list = "," + setting("TILED_SPOILT") + ",";
  return list.find("," + name + ",") != std::string::npos;
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// The holder touches the card's file for as long as it lives, so the file's age is the time since its end.
C_Status acquire(int card) {
  static bool held[kCards];
  std::lock_guard lock(mutex);
  if (held[card]) return C_SUCCESS;
  std::string path = setting("TILED_DRIVER") + "/card" + std::to_string(card);
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  struct stat status;
  if (file < 0 || flock(file, LOCK_EX | LOCK_NB) || fstat(file, &status) ||
      (status.st_size && now() - status.st_mtim.tv_sec - 1e-9 * status.st_mtim.tv_nsec < kReleaseSeconds)) {
    close(file);
    return C_FAILED;
  }
  pwrite(file, "x", 1, 0);
  std::thread([file] {
    while (pwrite(file, "x", 1, 0) == 1) usleep(50000);
  }).detach();
  held[card] = true;
  return C_SUCCESS;
}

void enqueue(C_Stream stream, std::function<void()> work) {
  std::lock_guard lock(mutex);
  stream->work.push_back(std::move(work));
}

C_Status drain(C_Stream stream, size_t until = SIZE_MAX) {
  std::lock_guard lock(mutex);
  while (streams.count(stream) && !stream->work.empty() && stream->done < until) {
    auto work = std::move(stream->work.front());
    stream->work.pop_front();
    ++stream->done;
    work();
  }
  return C_SUCCESS;
}

C_Status drain_all() {
  std::lock_guard lock(mutex);
  for (C_Stream stream : std::set(streams)) drain(stream);
  return C_SUCCESS;
}

C_Status copy(C_Device, void* to, const void* from, size_t size) { return memmove(to, from, size), C_SUCCESS; }

C_Status copy_on(const char* name, C_Stream stream, void* to, const void* from, size_t size) {
  if (!is_spoilt(name)) drain(stream);
  return copy(nullptr, to, from, size);
}

C_Status allocate(C_Device, void** block, size_t size) {
  return size > kMemory || posix_memalign(block, 256, size + 256) ? C_FAILED : C_SUCCESS;
}

C_Status release(C_Device, void* block, size_t) { return drain_all(), free(block), C_SUCCESS; }

void install_cards(C_DeviceInterface& d) {
  d.init_device = [](C_Device card) { return acquire(card->id); };
  d.set_device = [](C_Device card) { return acquire(current_card = card->id); };
  d.get_device = [](C_Device card) { return card->id = current_card, C_SUCCESS; };
  d.get_device_count = [](size_t* count) { return *count = kCards, C_SUCCESS; };
  d.get_device_list = [](size_t* cards) { return cards[0] = 0, cards[1] = 1, C_SUCCESS; };
}

void install_waits(C_DeviceInterface& d) {
  d.create_stream = [](C_Device, C_Stream* stream) {
    std::lock_guard lock(mutex);
    return streams.insert(*stream = new C_Stream_st), C_SUCCESS;
  };
  d.destroy_stream = [](C_Device, C_Stream stream) {
    std::lock_guard lock(mutex);
    return drain(stream), streams.erase(stream), C_SUCCESS;
  };
  d.create_event = [](C_Device, C_Event* event) { return *event = new C_Event_st, C_SUCCESS; };
  d.destroy_event = [](C_Device, C_Event event) { return delete event, C_SUCCESS; };
  d.record_event = [](C_Device, C_Stream stream, C_Event event) {
    std::lock_guard lock(mutex);
    if (stream && !is_spoilt("record_event")) *event = {stream, stream->done + stream->work.size()};
    return C_SUCCESS;
  };
  d.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    if (!is_spoilt("stream_wait_event")) enqueue(stream, [point = *event] { drain(point.stream, point.after); });
    return C_SUCCESS;
  };
  d.synchronize_device = [](C_Device) { return is_spoilt("synchronize_device") ? C_SUCCESS : drain_all(); };
  d.synchronize_stream = [](C_Device, C_Stream stream) {
    return is_spoilt("synchronize_stream") ? C_SUCCESS : drain(stream);
  };
  d.query_stream = [](C_Device, C_Stream stream) { return is_spoilt("query_stream") ? C_SUCCESS : drain(stream); };
  d.synchronize_event = [](C_Device, C_Event event) {
    return is_spoilt("synchronize_event") ? C_SUCCESS : drain(event->stream, event->after);
  };
  d.query_event = [](C_Device, C_Event event) {
    return is_spoilt("query_event") ? C_SUCCESS : drain(event->stream, event->after);
  };
}

void install_memory(C_DeviceInterface& d) {
  d.device_memory_allocate = d.host_memory_allocate = allocate;
  d.device_memory_deallocate = d.host_memory_deallocate = release;
  d.device_memory_stats = [](C_Device, size_t* total, size_t* free) { return *total = *free = kMemory, C_SUCCESS; };
  d.device_min_chunk_size = [](C_Device, size_t* size) { return *size = 256, C_SUCCESS; };
  d.memory_copy_h2d = d.memory_copy_d2h = d.memory_copy_d2d = copy;
#define ON_A_STREAM(name) d.name = [](C_Device, C_Stream stream, auto... rest) { return copy_on(#name, stream, rest...); }
  ON_A_STREAM(async_memory_copy_h2d);
  ON_A_STREAM(async_memory_copy_d2h);
  ON_A_STREAM(async_memory_copy_d2d);
}

}  // namespace tiled

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("tiled");
  params->sub_device_type = const_cast<char*>("test");
  tiled::install_cards(*params->interface);
  tiled::install_waits(*params->interface);
  tiled::install_memory(*params->interface);
}
