// Which elements an indexing kernel addresses.
#pragma once

#include <optional>

#include "faults.h"

namespace sim {

// The elements of a dense operand, or of the result, each stand for one element of an indexed tensor.
struct Indexing {
  enum Form { kSlices, kElements, kCoordinates } form;
  int index_input, indexed_input;
  int axis;
  bool writes;  // input 2 goes into the result; else the result is read from the indexed input

  const DenseTensor& index(const Call& call) const { return *leaves(call.inputs[index_input][0])[0]; }
  const DenseTensor& indexed(const Call& call) const { return *leaves(call.inputs[indexed_input][0])[0]; }
  int64_t length(const Call& call, int64_t item) const;  // of the axis that this item of the index runs along
  // For each element of a dense tensor of this shape. An index out of range gives a place out of range.
  std::vector<int64_t> places(const Call& call, const phi::DDim& dense) const;
};

std::optional<Indexing> indexing_of(const Call& call);

}  // namespace sim
