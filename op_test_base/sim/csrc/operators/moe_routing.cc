// Mixtures of experts: counting, renaming and dropping routes, and the loss that balances them.
#include <numeric>

#include "matrix.h"

namespace sim::moe_routing {

double total(const Numbers& numbers) { return std::accumulate(numbers.begin(), numbers.end(), 0.0); }

void aux_loss(const Context& context, const DenseTensor& gate_prob, const DenseTensor& dispatch_mask,
              const Optional& tokens_mask, const Optional& dispatched_tokens, int64_t experts, bool use_group,
              int64_t k, float least, DenseTensor* loss_out, DenseTensor* length_out,
              DenseTensor* loads_out) {
  double length = double(gate_prob.numel()) / experts, factor = use_group ? double(experts) / k : experts;
  if (given(tokens_mask)) length = total(read(*tokens_mask));
  if (given(dispatched_tokens)) {
    double dispatched = total(read(*dispatched_tokens));
    if (given(tokens_mask) && dispatched_tokens->dims()[0] != gate_prob.dims()[0])
      factor *= dispatched / std::max<double>(length, least);
    length = dispatched;
  }
  length = std::max<double>(length, least);
  Numbers shares = Matrix(gate_prob).column_sums(), loads = Matrix(dispatch_mask).column_sums();
  require(loads.size() == shares.size(), "a count for each expert");
  double loss = 0;
  for (size_t expert = 0; expert < loads.size(); ++expert)
    loss += (loads[expert] /= length) * shares[expert] / length;
  write(context, loss_out, common::make_ddim({}), gate_prob.dtype(), {loss * factor});
  write(context, length_out, common::make_ddim({}), gate_prob.dtype(), {length});
  write(context, loads_out, {last_length(gate_prob)}, gate_prob.dtype(), loads);
}

void aux_loss_grad(const Context& context, const DenseTensor& gate_prob, const DenseTensor& length,
                   const DenseTensor& loads, const DenseTensor& loss_grad, int64_t experts, bool use_group,
                   int64_t k, DenseTensor* gate_prob_grad) {
  double factor = read(loss_grad).at(0) * experts / (use_group ? k : 1) / read(length).at(0);
  Numbers of_gates(gate_prob.numel()), shares = read(loads);
  for (size_t i = 0; i < of_gates.size(); ++i) of_gates[i] = factor * shares[i % shares.size()];
  write_like(context, gate_prob_grad, gate_prob, of_gates);
}

void ranks_and_local_experts(const Context& context, const DenseTensor& counts_on_device,
                             const std::vector<int64_t>& counts, int64_t local_experts,
                             DenseTensor* ranks_out, DenseTensor* experts_out) {
  Numbers lengths = read(counts_on_device), ranks, experts;
  for (int64_t expert = 0; expert < lengths.size(); ++expert) {
    append(ranks, Numbers(lengths[expert], expert / local_experts));
    append(experts, Numbers(lengths[expert], expert % local_experts));
  }
  phi::DDim dims{std::accumulate(counts.begin(), counts.end(), int64_t(0))};
  write(context, ranks_out, dims, DataType::INT32, ranks);
  write(context, experts_out, dims, DataType::INT32, experts);
}

// Each rank holds the experts of two modalities, one after the other.
void expand_modality(const Context& context, const DenseTensor& expert_id, int64_t per_modality,
                     int64_t group_size, int64_t modality, bool is_grouped, DenseTensor* out) {
  Numbers ids = read(expert_id);
  for (int64_t i = 0; i < ids.size(); ++i) {
    int64_t id = ids[i] + (is_grouped ? i % last_length(expert_id) * group_size : 0);
    ids[i] = per_modality > 0 ? (id / per_modality * 2 + modality) * per_modality + id % per_modality : id;
  }
  write_like(context, out, expert_id, ids);
}

Numbers histogram(const DenseTensor& x, int64_t low, int64_t high) {
  Numbers counts(high - low);
  for (double value : read(x))
    if (low <= value && value < high) ++counts[value - low];
  return counts;
}

// The dtype is a number of phi's, or one of the legacy programs', where int32 is 2 and int64 is 3.
void int_bincount(const Context& context, const DenseTensor& x, int64_t low, int64_t high, int64_t code,
                  DenseTensor* out) {
  DataType dtype = code == 2 ? DataType::INT32 : code == 3 ? DataType::INT64 : DataType(code);
  require(low < high && (dtype == DataType::INT32 || dtype == DataType::INT64), "bins of int32 or int64");
  write(context, out, {high - low}, dtype, histogram(x, low, high));
}

void number_count(const Context& context, const DenseTensor& ids, int experts, DenseTensor* out) {
  write(context, out, {experts}, ids.dtype(), histogram(ids, 0, experts));
}

// It fills each expert's places from the back. The GPU's order is that of its threads.
void assign_pos(const Context& context, const DenseTensor& expert_id, const DenseTensor& cumulative_counts,
                const DenseTensor& length, DenseTensor* out) {
  Numbers ids = read(expert_id), ends = read(cumulative_counts), places(read(length).at(0));
  for (size_t i = 0; i < ids.size(); ++i)
    if (ids[i] >= 0) places.at(--ends.at(ids[i])) = i;
  write(context, out, {int64_t(places.size())}, expert_id.dtype(), places);
}

void prune_gate(const Context& context, const DenseTensor& expert_id, const DenseTensor& capacities,
                int64_t /*experts*/, int64_t /*workers*/, DenseTensor* out) {
  Numbers ids = read(expert_id), room = read(capacities);
  for (double& id : ids)
    if (room.at(id)-- <= 0) id = -1;
  write_like(context, out, expert_id, ids);
}

// A token's second choice is dropped unless twice its weight reaches the token's random number.
void random_routing(const Context& context, const DenseTensor& draws, const DenseTensor& weights,
                    const DenseTensor& expert_id, DenseTensor* out) {
  Matrix ids(expert_id), offered(weights);
  Numbers drawn = read(draws);
  for (int64_t token = 0; ids.columns > 1 && token < ids.rows; ++token)
    if (2 * offered.at(token, 1) < drawn.at(token)) ids.at(token, 1) = -1;
  write_like(context, out, expert_id, ids.numbers);
}

void restrict_nonzero(const Context& context, const DenseTensor& condition, int64_t count, DenseTensor* out) {
  Numbers flags = read(condition), indices;
  int rank = condition.dims().size();
  for (int64_t i = 0; i < flags.size(); ++i)
    for (int64_t axis = 0, stride = flags.size(); flags[i] && axis < rank; ++axis)
      indices.push_back(i / (stride /= condition.dims()[axis]) % condition.dims()[axis]);
  require(indices.size() == count * rank, "the true number of elements that are set");
  write(context, out, {count, rank}, DataType::INT64, indices);
}

Extension offer([](C_DeviceInterface&) {
  const DataTypes integers{DataType::INT32, DataType::INT64};
  provide<&number_count>("number_count", {DataType::INT64});
  provide<&assign_pos>("assign_pos", {DataType::INT64});
  provide<&prune_gate>("prune_gate_by_capacity", {DataType::INT64});
  provide<&random_routing>("random_routing", kFloats);
  if (!kHasLargeModelOperators) return;
  provide<&aux_loss>("cal_aux_loss", kUpToFloat32);
  provide<&aux_loss_grad>("cal_aux_loss_grad", kUpToFloat32);
  provide<&ranks_and_local_experts>("build_src_rank_and_local_expert_id", {DataType::INT64});
  provide<&expand_modality>("expand_modality_expert_id", integers);
  provide<&int_bincount>("int_bincount", integers);
  provide<&restrict_nonzero>("restrict_nonzero", {DataType::BOOL});
});

}  // namespace sim::moe_routing
