// Mixtures of experts: sending tokens to their experts' rows, and bringing the results back.
#include "attention.h"
#include "matrix.h"

namespace sim::moe_dispatch {

// A token and one of its k choices.
struct Route {
  int64_t token, choice;
};

using Queues = std::vector<std::vector<Route>>;

double* row_of(Matrix& matrix, int64_t row) {
  require(0 <= row && row < matrix.rows, "rows that lie inside their tensor");
  return matrix.numbers.data() + row * matrix.columns;
}

void copy_row(Matrix& from, int64_t source, Matrix& to, int64_t target) {
  std::copy_n(row_of(from, source), from.columns, row_of(to, target));
}

// Each expert's routes. With `by_choice`, all first choices come before any second one.
Queues queues_of(const Matrix& ids, int64_t experts, bool by_choice) {
  Queues queues(experts);
  for (int64_t i = 0; i < ids.numbers.size(); ++i) {
    Route route = by_choice ? Route{i % ids.rows, i / ids.rows} : Route{i / ids.columns, i % ids.columns};
    int64_t expert = ids.at(route.token, route.choice);
    require(0 <= expert && expert < experts, "ids of experts that exist");
    queues[expert].push_back(route);
  }
  return queues;
}

// The bias takes part in the choice, and not in the weights.
Matrix best_experts(const Matrix& gates, const Optional& bias, int64_t k) {
  require(0 < k && k <= gates.columns, "no more choices than experts");
  Matrix ids(gates.rows, k);
  Numbers scores = gates.with_bias(bias);
  for (int64_t token = 0; token < gates.rows; ++token)
    for (int64_t choice = 0; choice < k; ++choice) {
      double *first = &scores[token * gates.columns], *best = std::max_element(first, first + gates.columns);
      ids.at(token, choice) = best - first, *best = -INFINITY;
    }
  return ids;
}

// The rows of [ranks, local experts, capacity], as [local experts, ranks, capacity].
int64_t regrouped(int64_t row, int64_t experts, int64_t capacity, int64_t ranks) {
  int64_t expert = row / capacity, local = experts / ranks;
  return (expert % local * ranks + expert / local) * capacity + row % capacity;
}

void dispatch_to_ranks(const Context& context, const DenseTensor& x, const DenseTensor& gate_logits,
                       const Optional& bias, int64_t k, int64_t capacity, bool use_pad, int64_t ranks,
                       const phi::DDim& dims, DenseTensor* y, DenseTensor* weights_out,
                       DenseTensor* index_out, DenseTensor* offsets_out, DenseTensor* ids_out) {
  Matrix tokens(x), gates(gate_logits), ids = best_experts(gates, bias, k);
  int64_t experts = gates.columns, start = 0;
  Matrix rows(use_pad ? experts * capacity : tokens.rows * k, tokens.columns);
  Matrix weights(tokens.rows, k), index(k, tokens.rows);
  Numbers offsets;
  for (auto& queue : queues_of(ids, experts, use_pad)) {
    int64_t expert = offsets.size();
    for (int64_t place = 0; place < std::min<int64_t>(queue.size(), capacity); ++place) {
      auto [token, choice] = queue[place];
      int64_t row = (use_pad ? expert * capacity : start) + place;
      weights.at(token, choice) = gates.at(token, expert), index.at(choice, token) = row;
      copy_row(tokens, token, rows, ranks > 1 ? regrouped(row, experts, capacity, ranks) : row);
    }
    offsets.push_back(start += queue.size());
  }
  write(context, y, dims, x.dtype(), rows.numbers);
  write(context, weights_out, {tokens.rows, k}, DataType::FLOAT32, weights.numbers);
  write(context, index_out, {k, tokens.rows}, DataType::INT32, index.numbers);
  write(context, offsets_out, {experts}, DataType::INT64, offsets);
  write(context, ids_out, {tokens.rows, k}, DataType::INT32, ids.numbers);
}

void gate_dispatch(const Context& context, const DenseTensor& x, const DenseTensor& gate_logits,
                   const Optional& bias, int64_t k, int64_t capacity, bool use_pad, DenseTensor* y,
                   DenseTensor* weights, DenseTensor* index, DenseTensor* offsets, DenseTensor* ids) {
  phi::DDim dims{use_pad ? last_length(gate_logits) * capacity : x.dims()[0] * k, last_length(x)};
  dispatch_to_ranks(context, x, gate_logits, bias, k, capacity, use_pad, 1, dims, y, weights, index, offsets,
                    ids);
}

void gate_dispatch_permute(const Context& context, const DenseTensor& x, const DenseTensor& gate_logits,
                           const Optional& bias, int64_t k, int64_t capacity, int64_t ranks, DenseTensor* y,
                           DenseTensor* weights, DenseTensor* index, DenseTensor* offsets, DenseTensor* ids) {
  require(ranks > 0 && last_length(gate_logits) % ranks == 0, "as many experts on each rank");
  phi::DDim dims{last_length(gate_logits) / ranks, ranks, capacity, last_length(x)};
  dispatch_to_ranks(context, x, gate_logits, bias, k, capacity, true, ranks, dims, y, weights, index, offsets,
                    ids);
}

// A route was kept if its weight is positive. Gives the gradient of the weights, and writes that of x.
Matrix gather_back(const Context& context, const DenseTensor& kept_weights, const DenseTensor& scatter_index,
                   const DenseTensor& y_grad, const DenseTensor& weights_grad,
                   const std::function<int64_t(int64_t)>& stored_at, DenseTensor* x_grad) {
  Matrix weights(kept_weights), index(scatter_index), upstream(y_grad), of_weights(weights_grad);
  Matrix of_x(weights.rows, upstream.columns);
  for (int64_t token = 0; token < weights.rows; ++token)
    for (int64_t choice = 0; choice < weights.columns; ++choice) {
      if (weights.at(token, choice) > 0)
        add_scaled(row_of(of_x, token), 1, row_of(upstream, stored_at(index.at(choice, token))),
                   of_x.columns);
      else of_weights.at(token, choice) = 0;
    }
  write(context, x_grad, {of_x.rows, of_x.columns}, y_grad.dtype(), of_x.numbers);
  return of_weights;
}

// Only the shape that Paddle has inferred for the result says how many experts there are.
void spread_over_gates(const Context& context, const Matrix& of_weights, const DenseTensor& expert_id,
                       DenseTensor* gates_grad) {
  if (!gates_grad) return;
  Matrix of_gates(of_weights.rows, last_length(*gates_grad));
  Numbers ids = read(expert_id);
  for (size_t i = 0; i < ids.size(); ++i)
    of_gates.numbers.at(i / of_weights.columns * of_gates.columns + ids[i]) = of_weights.numbers[i];
  write(context, gates_grad, {of_gates.rows, of_gates.columns}, DataType::FLOAT32, of_gates.numbers);
}

int64_t unmoved(int64_t row) { return row; }

void gate_dispatch_grad(const Context& context, const DenseTensor& weights, const DenseTensor& index,
                        const DenseTensor& ids, const DenseTensor& y_grad, const DenseTensor& weights_grad,
                        int64_t /*k*/, int64_t /*capacity*/, bool /*use_pad*/, DenseTensor* x_grad,
                        DenseTensor* gates_grad) {
  spread_over_gates(context, gather_back(context, weights, index, y_grad, weights_grad, unmoved, x_grad), ids,
                    gates_grad);
}

void gate_dispatch_permute_grad(const Context& context, const DenseTensor& weights, const DenseTensor& index,
                                const DenseTensor& ids, const DenseTensor& y_grad,
                                const DenseTensor& weights_grad, int64_t /*k*/, int64_t capacity,
                                int64_t ranks, DenseTensor* x_grad, DenseTensor* gates_grad) {
  auto stored_at = [&](int64_t row) { return regrouped(row, y_grad.dims()[0] * ranks, capacity, ranks); };
  spread_over_gates(context, gather_back(context, weights, index, y_grad, weights_grad, stored_at, x_grad),
                    ids, gates_grad);
}

// For the experts from `first` to `end`, whose rows are in the order of the tokens.
void partial(const Context& context, const DenseTensor& x, const DenseTensor& all_weights,
             const DenseTensor& expert_id, int64_t k, int64_t capacity, int64_t experts, bool use_pad,
             int64_t first, int64_t end, bool drops_earliest, DenseTensor* y, DenseTensor* weights_out,
             DenseTensor* index_out, DenseTensor* sources_out, DenseTensor* counts_out,
             DenseTensor* local_counts_out) {
  Matrix tokens(x), offered(all_weights), weights(tokens.rows, k), index(k, tokens.rows);
  Queues queues = queues_of(Matrix(expert_id), experts, true);
  Numbers sources, counts, local_counts(experts);
  for (auto& queue : queues) counts.push_back(queue.size());
  for (int64_t expert = first; expert < end; ++expert) {
    auto& queue = queues.at(expert);
    if (drops_earliest && !use_pad) std::reverse(queue.begin(), queue.end());
    queue.resize(std::min<int64_t>(queue.size(), capacity));
    std::stable_sort(queue.begin(), queue.end(), [](Route a, Route b) { return a.token < b.token; });
    for (auto [token, choice] : queue) {
      weights.at(token, choice) = offered.at(token, choice), index.at(choice, token) = sources.size();
      sources.push_back(token);
    }
    if (use_pad) sources.resize((expert - first + 1) * capacity, tokens.rows);
    local_counts[expert] = use_pad ? counts[expert] : queue.size();
  }
  not_simulated(sources.empty(), "a call in which no token stays");
  Matrix rows(sources.size(), tokens.columns);
  for (int64_t row = 0; row < rows.rows; ++row)
    if (sources[row] < tokens.rows) copy_row(tokens, sources[row], rows, row);
  write(context, y, {rows.rows, rows.columns}, x.dtype(), rows.numbers);
  write(context, weights_out, {tokens.rows, k}, DataType::FLOAT32, weights.numbers);
  write(context, index_out, {k, tokens.rows}, DataType::INT32, index.numbers);
  write(context, sources_out, {rows.rows}, DataType::INT32, sources);
  write(context, counts_out, {experts}, DataType::INT64, counts);
  write(context, local_counts_out, {experts}, DataType::INT64, local_counts);
}

void partial_grad(const Context& context, const DenseTensor& weights, const DenseTensor& index,
                  const DenseTensor& /*sources*/, const DenseTensor& /*counts*/,
                  const DenseTensor& /*local_counts*/, const DenseTensor& y_grad,
                  const DenseTensor& weights_grad, int64_t /*k*/, int64_t /*capacity*/, bool /*use_pad*/,
                  int64_t /*first*/, int64_t /*end*/, DenseTensor* x_grad, DenseTensor* all_weights_grad) {
  write_like(context, all_weights_grad, weights,
             gather_back(context, weights, index, y_grad, weights_grad, unmoved, x_grad).numbers);
}

void combine_with(const Context& context, const DenseTensor& x, const Numbers& factors,
                  const DenseTensor& scatter_index, bool skips_zeros, DenseTensor* y) {
  Matrix rows(x), index(scatter_index), sums(index.rows, rows.columns);
  for (size_t i = 0; i < index.numbers.size(); ++i)
    if (factors.at(i) || !skips_zeros)
      add_scaled(row_of(sums, i / index.columns), factors[i], row_of(rows, index.numbers[i]), rows.columns);
  write(context, y, {sums.rows, sums.columns}, x.dtype(), sums.numbers);
}

// As on the GPU, a row is written and not added to: it belongs to one route.
void scatter_back(const Context& context, const DenseTensor& x, const Numbers& factors,
                  const DenseTensor& scatter_index, const DenseTensor& y_grad, DenseTensor* x_grad) {
  Matrix index(scatter_index), upstream(y_grad), of_x(x.dims()[0], upstream.columns);
  for (size_t i = 0; i < index.numbers.size(); ++i)
    for (int64_t column = 0; factors.at(i) && column < of_x.columns; ++column)
      row_of(of_x, index.numbers[i])[column] = factors[i] * upstream.at(i / index.columns, column);
  write(context, x_grad, x.dims(), y_grad.dtype(), of_x.numbers);
}

void combine(const Context& context, const DenseTensor& x, const DenseTensor& weights,
             const DenseTensor& index, DenseTensor* y) {
  combine_with(context, x, read(weights), index, false, y);
}

void combine_grad(const Context& context, const DenseTensor& x, const DenseTensor& weights,
                  const DenseTensor& index, const DenseTensor& y_grad, DenseTensor* x_grad,
                  DenseTensor* weights_grad) {
  scatter_back(context, x, read(weights), index, y_grad, x_grad);
  Matrix rows(x), upstream(y_grad);
  Numbers products = read(index);
  for (size_t i = 0; i < products.size(); ++i)
    products[i] = dot(row_of(upstream, i / last_length(index)), row_of(rows, products[i]), rows.columns);
  write_like(context, weights_grad, weights, products);
}

Numbers is_beyond(const DenseTensor& weights, double epsilon) {
  Numbers found = read(weights);
  for (double& weight : found) weight = !(std::fabs(weight) <= epsilon);
  return found;
}

void combine_no_weight(const Context& context, const DenseTensor& x, const DenseTensor& weights,
                       const DenseTensor& index, float epsilon, DenseTensor* y) {
  combine_with(context, x, is_beyond(weights, epsilon), index, true, y);
}

void combine_no_weight_grad(const Context& context, const DenseTensor& x, const DenseTensor& weights,
                            const DenseTensor& index, const DenseTensor& y_grad, float epsilon,
                            DenseTensor* x_grad) {
  scatter_back(context, x, is_beyond(weights, epsilon), index, y_grad, x_grad);
}

// The rows of each expert begin at a multiple of `alignment`. An id of -1 is no route.
void permute(const Context& context, const DenseTensor& x, const Optional& scale,
             const DenseTensor& expert_id, const DenseTensor& probabilities, int experts,
             const std::vector<int>& counts, int alignment, bool gathers, bool /*using_ue8m0_scale*/,
             bool returns_experts, int buffer_size, DenseTensor* y, DenseTensor* map_out,
             DenseTensor* probabilities_out, DenseTensor* scale_out, DenseTensor* experts_out) {
  not_simulated(buffer_size >= 0, "a buffer of a given size");
  require(counts.size() == experts && alignment > 0, "a count for each expert");
  std::vector<int64_t> next{0};
  for (int count : counts) next.push_back(next.back() + (count + alignment - 1) / alignment * alignment);
  int64_t total = next.back(), k = last_length(expert_id);
  Numbers ids = read(expert_id), offered = read(probabilities), map(x.dims()[0] * experts, -1);
  Numbers shares(total), owners(total, -1), sources(total, -1);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0) continue;
    int64_t row = map.at(i / k * experts + ids[i]) = next.at(ids[i])++;
    shares.at(row) = offered[i], owners[row] = ids[i], sources[row] = i / k;
  }
  auto gather = [&](const DenseTensor& from, DenseTensor* to) {  // a float8 is read as its byte
    Matrix stored(from), rows(gathers ? total : 0, stored.columns);
    for (int64_t row = 0; row < rows.rows; ++row)
      if (sources[row] >= 0) copy_row(stored, sources[row], rows, row);
    write(context, to, {rows.rows, rows.columns}, from.dtype(), rows.numbers);
  };
  gather(x, y);
  if (given(scale)) gather(*scale, scale_out);
  else write(context, scale_out, {0}, DataType::FLOAT32, {});
  write(context, map_out, {x.dims()[0], experts}, DataType::INT32, map);
  write(context, probabilities_out, {total}, DataType::FLOAT32, shares);
  write(context, experts_out, {returns_experts ? total : 0}, DataType::INT32, owners);
}

void unpermute(const Context& context, const DenseTensor& x, const DenseTensor& row_map,
               const DenseTensor& expert_id, const DenseTensor& probabilities, int tokens, int experts,
               bool /*use_mix_precision*/, bool is_weighted, DenseTensor* y, DenseTensor* probabilities_out) {
  Matrix rows(x), sums(tokens, rows.columns);
  Numbers map = read(row_map), offered = read(probabilities), shares = read(expert_id);
  for (size_t i = 0; i < map.size(); ++i)
    if (map[i] >= 0)
      add_scaled(row_of(sums, i / experts), is_weighted ? offered.at(map[i]) : 1, row_of(rows, map[i]),
                 rows.columns);
  for (size_t i = 0; i < shares.size(); ++i)
    shares[i] = shares[i] < 0 ? 0 : offered.at(map.at(i / last_length(expert_id) * experts + shares[i]));
  write(context, y, {sums.rows, sums.columns}, x.dtype(), sums.numbers);
  write(context, probabilities_out, expert_id.dims(), DataType::FLOAT32, shares);
}

Extension offer([](C_DeviceInterface&) {
  if (!kHasLargeModelOperators) return;
  provide<&gate_dispatch>("moe_gate_dispatch", kUpToFloat32);
  provide<&gate_dispatch_grad>("moe_gate_dispatch_grad", kUpToFloat32);
  provide<&gate_dispatch_permute>("moe_gate_dispatch_permute", kUpToFloat32);
  provide<&gate_dispatch_permute_grad>("moe_gate_dispatch_permute_grad", kUpToFloat32);
  provide<&partial>("moe_gate_dispatch_partial_nosoftmaxtopk", kUpToFloat32);
  provide<&partial_grad>("moe_gate_dispatch_partial_nosoftmaxtopk_grad", kUpToFloat32);
  provide<&combine>("moe_combine", kUpToFloat32);
  provide<&combine_grad>("moe_combine_grad", kUpToFloat32);
  provide<&combine_no_weight>("moe_combine_no_weight", kUpToFloat32);
  provide<&combine_no_weight_grad>("moe_combine_no_weight_grad", kUpToFloat32);
  provide<&permute>("moe_permute", {DataType::BFLOAT16, DataType::FLOAT8_E4M3FN});
  provide<&unpermute>("moe_unpermute", {DataType::BFLOAT16});
});

}  // namespace sim::moe_dispatch
