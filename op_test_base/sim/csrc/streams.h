// The order of work on streams.
//
// Work is carried out at once, so memory always holds the newest bytes. What each write replaced is kept
// until the host has waited for it, and is shown to any reader that has not waited.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "paddle/phi/backends/device_ext.h"

namespace sim {

// A point in the device's work: on each stream, the number of the last piece that is done by then.
struct Progress {
  std::map<C_Stream, uint64_t> done;
  double time = 0;
  bool polled = false;
};

constexpr C_Stream kHost = nullptr;  // in place of a stream: work that is done when its call returns

bool is_asynchronous();

// waits.cc, copies.cc
void install_waits(C_DeviceInterface& device);
void install_copies(C_DeviceInterface& device);
void wait_for_card(int card);
C_Stream reader_for(const char* callback, C_Stream stream);  // that stream, unless the callback ignores it

// order.cc
void work_asynchronously();
// The bytes as `reader` sees them, if that differs from what memory holds.
std::optional<std::string> stale_bytes(C_Stream reader, const void* data, size_t size);
// What a write is about to replace. Empty if that is too much to keep.
std::string bytes_before(const void* data, size_t size);
// With nothing in `before`, an early reader sees bytes of 0xff: NaN, or -1. Returns the write's number.
uint64_t note_write(C_Stream writer, void* data, size_t size, std::string before);
bool is_latest_pending_write(uint64_t number, const void* data, size_t size);
void forget_writes(void* data, size_t size);
void before_next_work(std::function<void()> action);
void when_done(C_Stream stream, std::function<void()> action);
// The stream works for so long, from `earliest` or from when it is free.
void occupy(C_Stream stream, double earliest, double seconds);

void record(C_Stream stream, Progress& point);
void stream_waits(C_Stream stream, const Progress& point);
void host_waits(const Progress& point);
bool poll(Progress& point);

}  // namespace sim

struct C_Stream_st {
  int card;
  sim::Progress queued;  // its own work, and all that it has been told to wait for
};

struct C_Event_st {
  sim::Progress recorded;
};
