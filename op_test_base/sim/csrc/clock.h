// Time, in seconds.
#pragma once

#include <time.h>
#include <unistd.h>

#include <algorithm>

namespace sim {

inline double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// A sleep ends late by more than a short delay lasts, so the last stretch is spent spinning.
inline void sleep_until(double moment) {
  constexpr double kSpin = 300e-6;
  for (double left; (left = moment - now()) > 0;)
    if (left > kSpin) usleep(std::min(left - kSpin, 0.5) * 1e6);
}

}  // namespace sim
