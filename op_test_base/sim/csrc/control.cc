// The switches: planted faults and the trace. Set from the environment, or through the C functions below.
#include <fstream>
#include <mutex>

#include "faults.h"
#include "plugin.h"

namespace sim {
namespace {

struct Planted {
  std::string name;
  Fault fault;
  std::vector<std::string> triggers;
  Memo memo;
};

struct Traced {
  int64_t calls = 0;
  std::set<std::string> triggers;
  Memo memo;
};

std::atomic<bool> plain{true};
std::mutex switches;
std::map<std::string, Planted> planted;
std::map<std::pair<std::string, std::string>, Traced> trace;
bool tracing = false;
std::string trace_file;

void refresh() { plain = planted.empty() && !tracing && trace_file.empty(); }

// Returns what is wrong with the text, if anything. Trigger names have been checked in Python.
std::string plant(const std::string& text) {
  std::map<std::string, Planted> wanted;
  for (auto& item : split(text, ',')) {
    auto parts = split(item, ':');
    if (parts.size() < 2 || !faults().count(parts[1])) return item + " names no fault";
    if (!entries().count(parts[0])) return "the device has no kernel " + parts[0] + " to plant a fault in";
    wanted[parts[0]] = {parts[1], faults().at(parts[1]), {parts.begin() + 2, parts.end()}};
  }
  for (auto& [kernel, fault] : planted)
    if (fault.name == "cpu_fallback") set_registered(kernel, true);
  planted = std::move(wanted);
  for (auto& [kernel, fault] : planted)
    if (fault.name == "cpu_fallback") set_registered(kernel, false);
  device_lost = false;
  refresh();
  return "";
}

void record(const Call& call) {
  std::string dtype = phi::DataTypeToString(call.entry.dtype());
  if (!trace_file.empty())
    std::ofstream(trace_file, std::ios::app)
        << call.entry.name + "\t" + dtype + (call.dygraph ? "\tdygraph\n" : "\tstatic\n");
  if (!tracing) return;
  Traced& traced = trace[{call.entry.name, dtype}];
  ++traced.calls;
  traced.triggers.merge(triggers_met(call, traced.memo));
}

bool strike(Call& call, Planted& fault) {
  int only_output = -1;
  if (!fault.triggers.empty()) {
    auto met = triggers_met(call, fault.memo);
    for (auto& trigger : fault.triggers) {
      if (!met.count(trigger)) return false;
      sscanf(trigger.c_str(), "output%d", &only_output);
    }
  }
  ++fault.memo.strikes;
  Strike strike{call, fault.memo, only_output};
  fault.fault(strike);
  return true;
}

const char* answer(std::string text) {
  static std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

}  // namespace

void dispatch(Call& call) {
  if (plain) return compute(call);
  // A kernel of Paddle's may call another of the device's, and the lock is already held then.
  thread_local bool inside = false;
  if (inside) return compute(call);
  std::lock_guard lock(switches);
  inside = true;
  std::shared_ptr<void> leave(nullptr, [](void*) { inside = false; });
  if (device_lost)
    PADDLE_THROW(common::errors::External("NPU error 507011: the device is unusable after an earlier error."));
  record(call);
  auto fault = planted.find(call.entry.name);
  if (fault == planted.end() || !strike(call, fault->second)) compute(call);
}

void configure_from_environment() {
  trace_file = environment("NPU_SIM_TRACE");
  std::string problem = plant(environment("NPU_SIM_FAULT"));
  if (!problem.empty()) refuse("NPU_SIM_FAULT: " + problem);
}

extern "C" {

const char* npu_sim_plant(const char* text) {
  std::lock_guard lock(switches);
  return answer(plant(text));
}

// Returns the calls so far, a line for each kernel and dtype, and starts afresh or stops.
const char* npu_sim_trace(int go_on) {
  std::lock_guard lock(switches);
  std::string text;
  for (auto& [key, traced] : trace) {
    text += key.first + " " + key.second + " " + std::to_string(traced.calls);
    for (auto& trigger : traced.triggers) text += " " + trigger;
    text += "\n";
  }
  trace.clear();
  tracing = go_on;
  refresh();
  return answer(text);
}

}  // extern "C"

}  // namespace sim
