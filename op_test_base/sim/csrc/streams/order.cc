// The work that the host has not yet waited for, and who can see its writes.
#include <pthread.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "clock.h"
#include "streams.h"

namespace sim {
namespace {

// A real queue is finite too. Past these, the oldest work of a stream counts as done.
constexpr size_t kMostQueued = 1024;
constexpr size_t kMostKeptBytes = 64 << 20;

struct Work {
  uint64_t number;
  char* data;
  size_t size;
  std::string before;
  std::function<void()> callback;

  bool overlaps(const void* start, size_t length) const {
    auto* other = static_cast<const char*>(start);
    return size && length && data < other + length && other < data + size;
  }
};

struct Queue {
  std::deque<Work> work;
  size_t kept_bytes = 0;
};

bool asynchronous = false;
uint64_t last_number = 0;
// Never destroyed: Paddle frees its streams and memory after this library's destructors have run.
auto& order_mutex = *new std::mutex;
auto& pending = *new std::map<C_Stream, Queue>;
auto& deferred = *new std::vector<std::function<void()>>;

// Callbacks may call the runtime, so they run once the lock is released.
class Lock {
 public:
  Lock() { order_mutex.lock(); }

  ~Lock() {
    order_mutex.unlock();
    for (auto& callback : callbacks_) callback();
  }

  void finish_oldest(Queue& queue) {
    Work& work = queue.work.front();
    if (work.callback) callbacks_.push_back(std::move(work.callback));
    queue.kept_bytes -= work.before.size();
    queue.work.pop_front();
  }

 private:
  std::vector<std::function<void()>> callbacks_;
};

void run_deferred() {
  for (auto& action : std::exchange(deferred, {})) action();
}

uint64_t last_done(const Progress& point, C_Stream stream) {
  auto found = point.done.find(stream);
  return found == point.done.end() ? 0 : found->second;
}

// The pending writes to these bytes that `viewer` has not waited for.
template <class Action>
void for_unseen(C_Stream viewer, const void* data, size_t size, Action action) {
  for (auto& [stream, queue] : pending) {
    if (stream == viewer) continue;
    uint64_t seen = viewer ? last_done(viewer->queued, stream) : 0;
    for (auto work = queue.work.rbegin(); work != queue.work.rend() && work->number > seen; ++work)
      if (work->overlaps(data, size)) action(*work);
  }
}

uint64_t enqueue(Lock& lock, C_Stream stream, Work work) {
  Queue& queue = pending[stream];
  stream->queued.done[stream] = work.number = ++last_number;
  stream->queued.polled = false;
  queue.kept_bytes += work.before.size();
  queue.work.push_back(std::move(work));
  while (queue.work.size() > kMostQueued || queue.kept_bytes > kMostKeptBytes) lock.finish_oldest(queue);
  return last_number;
}

bool has_pending_work(const Progress& point) {
  for (auto& [stream, queue] : pending)
    if (queue.work.front().number <= last_done(point, stream)) return true;
  return false;
}

void finish_work(Lock& lock, const Progress& point) {
  run_deferred();
  for (auto entry = pending.begin(); entry != pending.end();) {
    auto& [stream, queue] = *entry;
    uint64_t last = last_done(point, stream);
    while (!queue.work.empty() && queue.work.front().number <= last) lock.finish_oldest(queue);
    entry = queue.work.empty() ? pending.erase(entry) : std::next(entry);
  }
}

}  // namespace

bool is_asynchronous() { return asynchronous; }

void work_asynchronously() {
  asynchronous = true;
  pthread_atfork([] { order_mutex.lock(); }, [] { order_mutex.unlock(); }, [] { order_mutex.unlock(); });
}

std::optional<std::string> stale_bytes(C_Stream reader, const void* data, size_t size) {
  Lock lock;
  run_deferred();
  std::map<uint64_t, const Work*, std::greater<>> newest_first;
  for_unseen(reader, data, size, [&](Work& work) { newest_first[work.number] = &work; });
  if (newest_first.empty()) return std::nullopt;
  auto* start = static_cast<const char*>(data);
  std::string bytes(start, size);
  for (auto [_, work] : newest_first) {
    const char* first = std::max<const char*>(start, work->data);
    size_t count = std::min<const char*>(start + size, work->data + work->size) - first;
    if (work->before.empty()) memset(&bytes[first - start], 0xff, count);
    else memcpy(&bytes[first - start], &work->before[first - work->data], count);
  }
  return bytes;
}

std::string bytes_before(const void* data, size_t size) {
  return asynchronous && size <= kMostKeptBytes ? std::string(static_cast<const char*>(data), size) : "";
}

uint64_t note_write(C_Stream writer, void* data, size_t size, std::string before) {
  if (!asynchronous || !size) return 0;
  Lock lock;
  run_deferred();
  // Of two writes in no order, the later call wins. So those that remain are always in order.
  for_unseen(writer, data, size, [](Work& work) { work.size = 0; });
  return writer ? enqueue(lock, writer, {0, static_cast<char*>(data), size, std::move(before)}) : 0;
}

bool is_latest_pending_write(uint64_t number, const void* data, size_t size) {
  Lock lock;
  uint64_t latest = 0;
  for_unseen(kHost, data, size, [&](Work& work) { latest = std::max(latest, work.number); });
  return latest && latest == number;
}

void forget_writes(void* data, size_t size) { note_write(kHost, data, size, ""); }

void before_next_work(std::function<void()> action) {
  Lock lock;
  deferred.push_back(std::move(action));
}

void when_done(C_Stream stream, std::function<void()> action) {
  if (!asynchronous || !stream) return action();
  Lock lock;
  enqueue(lock, stream, {0, nullptr, 0, "", std::move(action)});
}

void occupy(C_Stream stream, double earliest, double seconds) {
  if (!asynchronous || !stream) return sleep_until(earliest + seconds);
  Lock lock;
  stream->queued.time = std::max(stream->queued.time, earliest) + seconds;
}

void record(C_Stream stream, Progress& point) {
  Lock lock;
  point = stream ? stream->queued : Progress();
  point.polled = false;
}

void stream_waits(C_Stream stream, const Progress& point) {
  if (!stream) return host_waits(point);
  Lock lock;
  std::map<C_Stream, uint64_t> done;
  for (auto& [other, _] : pending)
    done[other] = std::max(last_done(stream->queued, other), last_done(point, other));
  stream->queued = {std::move(done), std::max(stream->queued.time, point.time)};
}

void host_waits(const Progress& point) {
  double time;
  {
    Lock lock;
    finish_work(lock, point);
    time = point.time;
  }
  sleep_until(time);
}

// The first poll finds the work unfinished. A later one is a wait, since a loop of them has to end.
bool poll(Progress& point) {
  Lock lock;
  if ((has_pending_work(point) && !std::exchange(point.polled, true)) || now() < point.time) return false;
  finish_work(lock, point);
  return true;
}

}  // namespace sim
