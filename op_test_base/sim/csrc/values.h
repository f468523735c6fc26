// The elements of a buffer as numbers, whatever their dtype.
#pragma once

#include <cstdint>

#include "paddle/phi/common/data_type.h"

namespace sim {

using phi::DataType;

bool is_half(DataType dtype);
bool is_floating(DataType dtype);  // complex too
bool is_integer(DataType dtype);   // not bool
DataType real_part(DataType dtype);
double epsilon(DataType dtype);
double smallest_normal(DataType dtype);
double rounded(double value, DataType dtype);

// A complex element counts as two values. long double holds every int64 exactly.
struct Values {
  using Number = long double;

  char* data = nullptr;
  int64_t size = 0;
  DataType dtype = DataType::UINT8;

  Number get(int64_t index) const;
  void set(int64_t index, Number value) const;

  template <class Change>
  void map(Change change) const {
    for (int64_t i = 0; i < size; ++i) set(i, change(get(i)));
  }
};

// Which special values occur.
struct Survey {
  bool nan = false, infinite = false, negative = false;
};

void survey(const Values& values, Survey& found);

// Rounds to nearest even, as hardware does.
void convert(const Values& from, const Values& to);

}  // namespace sim
