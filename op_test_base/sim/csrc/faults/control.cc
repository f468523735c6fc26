// The switches: faults, noise and the trace. Set from the environment, or through the C functions below.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <mutex>
#include <optional>

#include "faults.h"
#include "lengths.h"
#include "kinds.h"
#include "plugin.h"
#include "streams.h"

namespace sim {
namespace {

struct Planted {
  std::string name, argument;
  std::vector<Trigger> triggers;
  int only_output = -1;
  Memo memo;
};

struct Traced {
  int64_t calls = 0;
  std::set<std::string> triggers;
  std::map<int, int64_t> longest;  // of the first input, by axis
  Memo memo;
};

std::atomic<bool> plain{true};
std::mutex switches;
std::mutex replanting;  // callbacks run inside kernels, which hold the other lock
std::map<std::string, Planted> planted;
std::map<std::pair<std::string, std::string>, Traced> trace;
bool tracing = false;
std::string trace_file, watched, watched_arguments;
std::optional<uint64_t> noise;
int64_t* strikes = nullptr;

void refresh() { plain = planted.empty() && !tracing && trace_file.empty() && watched.empty() && !noise; }

// Takes `kernel:fault[=argument][:trigger...],...` as faults.py has checked and spelled it out.
// A `?` before a kernel lets the device lack it. Returns what is wrong with it, if anything.
std::string plant(const std::string& text) {
  std::map<std::string, Planted> wanted;
  for (auto& item : split(text, ',')) {
    auto parts = split(item, ':'), named = split(parts.at(1), '=');
    if (!faults().count(named[0]) && !is_missing_wait(named[0])) return item + " names no fault";
    if (is_missing_wait(named[0]) && !is_asynchronous())
      return item + " needs a device that works asynchronously";
    Planted fault{named[0], named.size() > 1 ? named[1] : ""};
    for (size_t i = 2; i < parts.size(); ++i) {
      fault.triggers.push_back(trigger_named(parts[i]));
      sscanf(parts[i].c_str(), "output%d", &fault.only_output);
    }
    if (parts[0] == "*") {
      for (auto& [kernel, _] : entries()) wanted.emplace(kernel, fault);
    } else if (parts[0][0] == '?') {
      if (entries().count(parts[0].substr(1))) wanted[parts[0].substr(1)] = fault;
    } else if (entries().count(parts[0]) ||
               (callback_names().count(parts[0]) && fault.name != "cpu_fallback")) {
      wanted[parts[0]] = fault;
    } else {
      return "the device has no kernel " + parts[0] + " to plant a fault in";
    }
  }
  for (auto& [kernel, fault] : planted)
    if (fault.name == "cpu_fallback") set_registered(kernel, true);
  std::lock_guard lock(replanting);
  planted = std::move(wanted);
  for (auto& [kernel, fault] : planted)
    if (fault.name == "cpu_fallback") set_registered(kernel, false);
  device_lost = false;
  refresh();
  return "";
}

void set_noise(const std::string& seed) {
  noise = seed.empty() ? std::nullopt : std::optional(std::stoull(seed));
  refresh();
}

// The file stays open, unless its reader has removed it.
void append_to_trace_file(const std::string& line) {
  static int file = -1;
  struct stat status;
  if (file >= 0 && !fstat(file, &status) && !status.st_nlink) close(std::exchange(file, -1));
  if (file < 0) file = open(trace_file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  write(file, line.data(), line.size());
}

void trace_call(const Call& call) {
  if (call.entry.name == watched) {
    for (auto& [term, value] : terms_of(call, true)) watched_arguments += term + "=" + value + "\t";
    watched_arguments += "\n";
  }
  if (!tracing && trace_file.empty()) return;
  std::string dtype = phi::DataTypeToString(call.entry.dtype());
  if (!trace_file.empty())
    append_to_trace_file(call.entry.name + "\t" + dtype + (call.dygraph ? "\tdygraph\n" : "\tstatic\n"));
  if (!tracing) return;
  Traced& traced = trace[{call.entry.name, dtype}];
  ++traced.calls;
  add_triggers_met(call, traced.memo, traced.triggers);
  add_lengths(call, traced.longest);
}

bool strike(Call& call, Planted& fault) {
  ++fault.memo.calls;
  if (!meets_all(fault.triggers, call, fault.memo)) return false;
  Strike strike{call, fault.memo, fault.argument, fault.only_output};
  ++fault.memo.strikes;
  if (strikes) ++*strikes;
  faults().at(fault.name)(strike);
  return true;
}

template <class Arguments>
std::string describe(const Arguments& arguments) {
  std::string text;
  for (auto& argument : arguments) {
    std::string type = argument.type_index.name();
    text += is_optional(argument.type_index)                ? 'o'
            : is_list(argument.type_index)                  ? 'l'
            : type.find("DenseTensor") != std::string::npos ? 't'
                                                            : 'x';
  }
  return text;
}

const char* answer(std::string text) {
  static std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

}  // namespace

void dispatch(Call& call) {
  // A kernel of Paddle's may call another of the device's, and the lock is already held then.
  thread_local bool inside = false;
  if (plain || inside) return compute(call);
  std::lock_guard lock(switches);
  inside = true;
  std::shared_ptr<void> leave(nullptr, [](void*) { inside = false; });
  if (device_lost)
    PADDLE_THROW(
        common::errors::External("NPU error 507011: the device is unusable after an earlier error."));
  trace_call(call);
  if (auto fault = planted.find(call.entry.name); fault != planted.end() && strike(call, fault->second))
    return;
  if (noise) compute_with_noise(call, *noise);
  else compute(call);
}

std::string fault_in(const std::string& callback) {
  if (plain) return "";
  std::lock_guard lock(replanting);
  auto fault = planted.find(callback);
  // A fault in a copy strikes its asynchronous form too.
  if (fault == planted.end() && callback.rfind("async_", 0) == 0) fault = planted.find(callback.substr(6));
  return fault == planted.end() ? "" : fault->second.name;
}

void configure_from_environment() {
  trace_file = environment("NPU_SIM_TRACE");
  for (auto& seed : split(environment("NPU_SIM_NOISE"), ',')) set_noise(seed);
  std::string problem = plant(environment("NPU_SIM_PLANTED"));
  if (!problem.empty()) refuse("NPU_SIM_FAULT: " + problem);
}

extern "C" {

const char* npu_sim_plant(const char* text) {
  std::lock_guard lock(switches);
  return answer(plant(text));
}

const char* npu_sim_noise(const char* seed) {
  std::lock_guard lock(switches);
  set_noise(seed);
  return "";
}

// Count strikes at this address. In shared memory, the count outlives a crash.
const char* npu_sim_count_strikes(int64_t* counter) {
  strikes = counter;
  return "";
}

// Returns the calls so far, a line for each kernel and dtype, and starts afresh or stops.
const char* npu_sim_trace(int go_on) {
  std::lock_guard lock(switches);
  std::string text;
  for (auto& [key, traced] : trace) {
    text += key.first + " " + key.second + " " + std::to_string(traced.calls);
    for (auto& trigger : traced.triggers) text += " " + trigger;
    for (auto [axis, length] : traced.longest)
      text += " length=" + std::to_string(length) + "/" + std::to_string(axis);
    text += "\n";
  }
  trace.clear();
  tracing = go_on;
  refresh();
  return answer(text);
}

// Returns the arguments of the calls so far of the watched kernel, a line each, and watches this one.
const char* npu_sim_arguments(const char* kernel) {
  std::lock_guard lock(switches);
  watched = kernel;
  refresh();
  return answer(std::exchange(watched_arguments, ""));
}

// A line for each kernel: name; dtypes; inputs; outputs; kinds.
const char* npu_sim_kernels() {
  std::string text;
  for (auto& [name, list] : entries()) {
    text += name + ";";
    for (const Entry* entry : list) text += phi::DataTypeToString(entry->dtype()) + " ";
    auto& signature = list[0]->worker.args_def();
    text += ";" + describe(signature.input_defs()) + ";" + describe(signature.output_defs()) + ";";
    text += signature.attribute_defs().empty() ? "" : "has_attributes ";
    text += std::string(moves_data(name) ? "moves_data " : "") + (is_random(name) ? "random\n" : "\n");
  }
  return answer(text);
}

}  // extern "C"

}  // namespace sim
