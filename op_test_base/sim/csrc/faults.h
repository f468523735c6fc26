// The faults that can be planted in a kernel, and the conditions under which they strike.
// faults.py gives them their public names and says what each one imitates.
#pragma once

#include <atomic>
#include <deque>
#include <set>

#include "call.h"
#include "kinds.h"

namespace sim {

// What a planted fault remembers between calls, by the shapes of a call.
struct Memo {
  std::set<std::string> seen, compiled;
  std::map<std::string, std::vector<std::string>> results;
  std::map<std::string, std::vector<phi::Attribute>> attributes;
  int64_t calls = 0, strikes = 0;
};

// One faulty call. The fault runs the kernel itself, so it can act before and after.
struct Strike {
  Call& call;
  Memo& memo;
  std::string argument;  // what follows `=` in the fault's name
  int only_output = -1;
  std::deque<DenseTensor> copies;
  std::vector<std::unique_ptr<phi::TensorBase>> sparse_copies;

  std::vector<DenseTensor*> results() const;  // the outputs to damage
  // Replace a dense or sparse input by another tensor on the same memory. Null if it has no values.
  DenseTensor* stand_in(const phi::TensorBase*& input);
  // Give the kernel a private copy of an input, and return its values. Empty if it has none.
  Values substitute(size_t input, size_t item = 0);

  template <class Change>
  void change_inputs(Change change) {
    for (size_t input = 0; input < call.inputs.size(); ++input)
      for (size_t item = 0; item < call.inputs[input].size(); ++item) change(substitute(input, item));
  }

  template <class Change>
  void change_results(Change change) {
    if (hands_input_out(call.entry.name)) change_inputs([&](Values given) { given.size ? change(given) : void(); });
    compute(call);
    for (DenseTensor* result : results()) change(values(*result));
  }
};

using Fault = void (*)(Strike&);
std::map<std::string, Fault>& faults();

struct Faults {
  Faults(std::initializer_list<std::pair<const std::string, Fault>> some) { faults().insert(some); }
};

extern std::atomic<bool> device_lost;  // once set, every kernel fails

// strike.cc
DenseTensor copy_of(const DenseTensor& tensor, const Call& call);
Values::Number spoiled(Values::Number value, DataType dtype);  // a plainly different value
uint64_t scramble(uint64_t bits);
int last_operand(const Call& call);  // in a gradient kernel, the upstream gradient; -1 if none
// The outputs, in memory of their own, for the inputs that `inputs` stands in for.
std::deque<DenseTensor> compute_aside(const Call& call, const Inputs& inputs);

// triggers.cc
class Facts;
using Trigger = std::function<bool(Facts&)>;
Trigger trigger_named(const std::string& text);
bool meets_all(const std::vector<Trigger>& triggers, const Call& call, Memo& memo);
void add_triggers_met(const Call& call, Memo& memo, std::set<std::string>& met);
std::string shapes_of(const std::vector<DenseTensor*>& tensors);
std::string text_of(const phi::Attribute& attribute);
std::vector<int64_t> integers_of(const phi::Attribute& attribute);

// arguments.cc
using Terms = std::map<std::string, std::string>;
Terms terms_of(const Call& call, bool with_values);
bool meets_comparison(const Call& call, const std::vector<std::string>& words);  // left, relation, right

// noise.cc
void compute_with_noise(Call& call, uint64_t seed);

}  // namespace sim
