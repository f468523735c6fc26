// What a kernel does with an index that is out of range.
#include "indexing.h"

namespace sim {

std::optional<Indexing> indexing_of(const Call& call) {
  constexpr int kAttribute = -1;
  static const std::map<std::string, Indexing> known = {
      {"gather", {Indexing::kSlices, 1, 0, kAttribute, false}},
      {"gather_grad", {Indexing::kSlices, 1, 0, kAttribute, true}},
      {"index_select", {Indexing::kSlices, 1, 0, kAttribute, false}},
      {"index_select_grad", {Indexing::kSlices, 1, 0, kAttribute, true}},
      {"embedding", {Indexing::kSlices, 0, 1, 0, false}},
      {"embedding_grad", {Indexing::kSlices, 0, 1, 0, true}},
      {"index_add", {Indexing::kSlices, 1, 0, kAttribute, true}},
      {"scatter", {Indexing::kSlices, 1, 0, 0, true}},
      {"gather_nd", {Indexing::kCoordinates, 1, 0, 0, false}},
      {"gather_nd_grad", {Indexing::kCoordinates, 1, 0, 0, true}},
      {"scatter_nd_add", {Indexing::kCoordinates, 1, 0, 0, true}},
      {"index_sample", {Indexing::kElements, 1, 0, 1, false}},
      {"index_sample_grad", {Indexing::kElements, 1, 0, 1, true}},
      {"take_along_axis", {Indexing::kElements, 1, 0, kAttribute, false}},
      {"take_along_axis_grad", {Indexing::kElements, 1, 0, kAttribute, true}},
      {"put_along_axis", {Indexing::kElements, 1, 0, kAttribute, true}},
  };
  auto found = known.find(call.entry.name);
  if (found == known.end()) return {};
  Indexing indexing = found->second;
  int rank = indexing.indexed(call).dims().size();
  if (!rank || indexing.indexed(call).numel() <= 0 || !has_values(indexing.index(call))) return {};
  if (indexing.axis == kAttribute) indexing.axis = (integers_of(call.attributes[0])[0] + rank) % rank;
  return indexing;
}

int64_t Indexing::length(const Call& call, int64_t item) const {
  auto dims = index(call).dims();
  return indexed(call).dims()[form == kCoordinates ? item % dims[dims.size() - 1] : axis];
}

std::vector<int64_t> Indexing::places(const Call& call, const phi::DDim& dense) const {
  Values indices = values(index(call));
  auto dims = indexed(call).dims(), strides = phi::DenseTensorMeta::calc_strides(dims);
  auto along = [&](int64_t item) -> int64_t {
    return indices.get(item) + (indices.get(item) < 0 ? length(call, item) : 0);
  };
  std::vector<int64_t> found(common::product(dense));
  for (int64_t i = 0; i < found.size(); ++i) {
    if (form == kSlices) {
      int64_t inner = strides[axis];
      found[i] = (i / inner / indices.size * dims[axis] + along(i / inner % indices.size)) * inner + i % inner;
    } else if (form == kCoordinates) {
      int64_t depth = index(call).dims()[index(call).dims().size() - 1], inner = strides[depth - 1];
      found[i] = i % inner;
      for (int k = 0; k < depth; ++k) found[i] += along(i / inner * depth + k) * strides[k];
    } else {
      for (int64_t k = dense.size() - 1, rest = i; k >= 0; rest /= dense[k--])
        found[i] += (k == axis ? along(i) : rest % dense[k]) * strides[k];
    }
  }
  return found;
}

namespace {

void clamped_index(Strike& strike) {
  if (auto indexing = indexing_of(strike.call)) {
    Values indices = strike.substitute(indexing->index_input);
    for (int64_t i = 0; i < indices.size; ++i) {
      int64_t length = indexing->length(strike.call, i), index = indices.get(i);
      if (index >= length || index < -length) indices.set(i, index < 0 ? 0 : length - 1);
    }
  }
  compute(strike.call);
}

void unchecked_index(Strike& strike) {
  Call& call = strike.call;
  auto indexing = indexing_of(call);
  Call given = call;
  clamped_index(strike);
  if (!indexing || strike.results().empty()) return;
  const DenseTensor &result = *strike.results()[0], &indexed = indexing->indexed(given);
  const DenseTensor& dense = indexing->writes ? *leaves(call.inputs[2][0])[0] : result;
  auto places = indexing->places(given, dense.dims());
  for (int64_t i = 0; i < places.size(); ++i) {
    if (places[i] >= 0 && places[i] < indexed.numel()) continue;
    if (indexing->writes) values(result).set(places[i], values(dense).get(i));
    else values(result).set(i, values(indexed).get(places[i]));
  }
}

// As an assertion in a GPU's kernel does.
void trapped_index(Strike& strike) {
  try {
    compute(strike.call);
  } catch (...) {
    device_lost = true;
    throw;
  }
}

Faults indexing_faults{
    {"clamped_index", clamped_index},
    {"unchecked_index", unchecked_index},
    {"trapped_index", trapped_index},
};

}  // namespace
}  // namespace sim
