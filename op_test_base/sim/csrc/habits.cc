// Habits of real cards: one process holds a card, and a copy is done when it returns.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <mutex>
#include <thread>

#include "plugin.h"
#include "streams.h"

namespace sim {
namespace {

C_DeviceInterface plain;

double seconds_since(const timespec& then) {
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return now.tv_sec - then.tv_sec + 1e-9 * (now.tv_nsec - then.tv_nsec);
}

// The holder keeps writing to the card's file, so the file's age is the time since that process ended.
bool acquire(int card) {
  static std::mutex mutex;
  static std::set<int> held;
  std::lock_guard lock(mutex);
  if (held.count(card)) return true;
  std::string path = environment("NPU_SIM_LOCKS") + "/npu" + std::to_string(card) + ".lock";
  double release_seconds = atoi(environment("NPU_SIM_RELEASE_MS").c_str()) / 1e3;
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  struct stat status;
  if (file < 0 || flock(file, LOCK_EX | LOCK_NB) || fstat(file, &status) ||
      (status.st_size && seconds_since(status.st_mtim) < release_seconds))
    return close(file), false;
  std::thread([file] {
    while (pwrite(file, ".", 1, 0) == 1) usleep(20000);
  }).detach();
  return held.insert(card).second;
}

#define DRAINING(name)                                               \
  device.name = [](C_Device card, C_Stream stream, auto... copy) {   \
    C_Status status = plain.name(card, stream, copy...);             \
    if (stream) host_waits(stream->queued);                          \
    return status;                                                   \
  }

Extension habits([](C_DeviceInterface& device) {
  plain = device;
  if (!environment("NPU_SIM_LOCKS").empty()) {
    device.init_device = [](C_Device card) { return acquire(card->id) ? plain.init_device(card) : C_FAILED; };
    device.set_device = [](C_Device card) { return acquire(card->id) ? plain.set_device(card) : C_FAILED; };
  }
  if (environment("NPU_SIM_COPIES") == "draining") {
    DRAINING(async_memory_copy_h2d);
    DRAINING(async_memory_copy_d2h);
    DRAINING(async_memory_copy_d2d);
  }
});

}  // namespace
}  // namespace sim
