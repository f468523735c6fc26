// Collectives as kernels of a program, with the meaning of Paddle's GPU kernels.
#include <cstring>

#include "ring.h"

namespace sim {
namespace collective_kernels {

using Parts = std::vector<std::string>;
enum Reduction { kSum, kMax, kMin, kProduct };  // as in Paddle's ReduceType

std::string bytes_of(const DenseTensor& x) { return has_values(x) ? std::string(address(x), byte_size(x)) : ""; }

std::string joined(const Parts& parts) {
  std::string whole;
  for (auto& part : parts) whole += part;
  return whole;
}

Parts cut(const DenseTensor& x, int count) {
  require(count > 0 && x.numel() % count == 0, "a tensor that divides into equal parts");
  std::string whole = bytes_of(x);
  Parts parts;
  for (int i = 0; i < count; ++i) parts.push_back(whole.substr(whole.size() / count * i, whole.size() / count));
  return parts;
}

phi::DDim with_length(phi::DDim dims, int axis, int64_t length) {
  dims[axis] = length;
  return dims;
}

void put(const Context& context, DenseTensor* out, const phi::DDim& dims, DataType dtype, const std::string& bytes) {
  context.Alloc(&out->Resize(dims), dtype);
  require(bytes.size() == byte_size(*out), "tensors of matching sizes on all ranks");
  if (!bytes.empty()) memcpy(address(*out), bytes.data(), bytes.size());
}

std::string reduced(Parts terms, DataType dtype, int reduction) {
  not_simulated(reduction > kProduct, "this reduction");
  auto numbers = [&](std::string& bytes) {
    return Values{bytes.data(), int64_t(bytes.size() / phi::SizeOf(dtype)), dtype};
  };
  Values out = numbers(terms[0]);
  for (int64_t i = 0; i < out.size; ++i) {
    Values::Number total = out.get(i);
    for (size_t peer = 1; peer < terms.size(); ++peer) {
      Values::Number term = numbers(terms[peer]).get(i);
      total = reduction == kMax   ? std::max(total, term)
              : reduction == kMin ? std::min(total, term)
              : reduction == kSum ? total + term
                                  : total * term;
    }
    out.set(i, total);
  }
  return terms[0];
}

void all_reduce(const Context& context, const DenseTensor& x, int reduction, DenseTensor* out) {
  put(context, out, x.dims(), x.dtype(), reduced(Ring(context).gather(bytes_of(x)), x.dtype(), reduction));
}

void sum_over_ranks(const Context& context, const DenseTensor& x, DenseTensor* out) {
  all_reduce(context, x, kSum, out);
}

// Only the root's result is written.
void reduce(const Context& context, const DenseTensor& x, int root, int reduction, DenseTensor* out) {
  Ring ring(context);
  Parts terms = ring.gather(bytes_of(x));
  if (ring.rank == root) put(context, out, x.dims(), x.dtype(), reduced(terms, x.dtype(), reduction));
  else context.Alloc(&out->Resize(x.dims()), x.dtype());
}

void reduce_scatter(const Context& context, const DenseTensor& x, int ranks, DenseTensor* out) {
  put(context, out, with_length(x.dims(), 0, x.dims()[0] / ranks), x.dtype(),
      reduced(trade(Ring(context).comm, cut(x, ranks)), x.dtype(), kSum));
}

void all_gather(const Context& context, const DenseTensor& x, int ranks, DenseTensor* out) {
  put(context, out, with_length(x.dims(), 0, x.dims()[0] * ranks), x.dtype(),
      joined(Ring(context).gather(bytes_of(x))));
}

void partial_all_gather(const Context& context, const DenseTensor& x, int ranks, int rank, DenseTensor* out) {
  put(context, out, x.dims(), x.dtype(), joined(Ring(context).gather(cut(x, ranks).at(rank))));
}

void all_to_all(const Context& context, const DenseTensor& x, DenseTensor* out) {
  Ring ring(context);
  put(context, out, x.dims(), x.dtype(), joined(trade(ring.comm, cut(x, ring.size))));
}

void broadcast(const Context& context, const DenseTensor& x, int root, DenseTensor* out) {
  put(context, out, x.dims(), x.dtype(), Ring(context).gather(bytes_of(x)).at(root));
}

void scatter(const Context& context, const DenseTensor& x, int /*ring_id*/, int root, int ranks,
             bool /*use_calc_stream*/, DenseTensor* out) {
  put(context, out, with_length(x.dims(), 0, x.dims()[0] / ranks), x.dtype(),
      trade(Ring(context).comm, cut(x, ranks)).at(root));
}

void barrier(const Context& context, const DenseTensor& x, DenseTensor* out) {
  Ring(context).gather(std::string());
  put(context, out, x.dims(), x.dtype(), bytes_of(x));
}

void concat(const Context& context, const DenseTensor& x, int /*rank*/, int ranks, int /*ring_id*/,
            bool /*use_calc_stream*/, bool /*use_model_parallel*/, DenseTensor* out) {
  Parts shards = Ring(context).gather(bytes_of(x));
  size_t row = last_length(x) * phi::SizeOf(x.dtype());
  std::string whole;
  for (size_t start = 0; start < shards[0].size(); start += row)
    for (auto& shard : shards) whole.append(shard, start, row);
  put(context, out, with_length(x.dims(), x.dims().size() - 1, last_length(x) * ranks), x.dtype(), whole);
}

void split(const Context& context, const DenseTensor& x, int rank, int ranks, bool /*use_model_parallel*/,
           DenseTensor* out) {
  require(ranks >= 2 && rank >= 0 && rank < ranks, "two ranks or more, and one of them");
  int64_t width = last_length(x) / ranks;
  size_t element = phi::SizeOf(x.dtype());
  std::string whole = bytes_of(x), shard;
  for (size_t start = 0; start < whole.size(); start += last_length(x) * element)
    shard.append(whole, start + rank * width * element, width * element);
  put(context, out, with_length(x.dims(), x.dims().size() - 1, width), x.dtype(), shard);
}

// Counts are by rank, then by expert. A tensor's rows come in runs, in that order or by expert first.
template <bool to_experts>
void route(const Context& context, const DenseTensor& x, const DenseTensor& local_count,
           const DenseTensor& global_count, DenseTensor* out) {
  Ring ring(context);
  int64_t experts = local_count.numel() / ring.size, row = x.dims()[1] * phi::SizeOf(x.dtype());
  auto each_run = [&](bool by_expert, auto visit) {
    Numbers counts = read(by_expert ? global_count : local_count);
    for (int64_t i = 0; i < experts * ring.size; ++i) {
      int64_t peer = by_expert ? i % ring.size : i / experts, expert = by_expert ? i / ring.size : i % experts;
      visit(peer, size_t(counts.at(peer * experts + expert)) * row);
    }
  };
  std::string rows = bytes_of(x), result;
  Parts sent(ring.size);
  size_t taken = 0;
  each_run(!to_experts, [&](int64_t peer, size_t size) { sent[peer].append(rows, taken, size), taken += size; });
  Parts received = trade(ring.comm, sent);
  each_run(to_experts, [&](int64_t peer, size_t size) {
    result.append(received[peer], 0, size);
    received[peer].erase(0, size);
  });
  put(context, out, {int64_t(result.size()) / row, x.dims()[1]}, x.dtype(), result);
}

void send(const Context& context, const DenseTensor& x, int peer, bool dynamic_shape) {
  Ring ring(context);
  if (dynamic_shape)
    send_message(ring.comm, peer, {reinterpret_cast<const char*>(x.dims().Get()), x.dims().size() * sizeof(int64_t)});
  send_message(ring.comm, peer, bytes_of(x));
}

void receive(const Context& context, int peer, DataType dtype, const std::vector<int>& /*out_shape*/,
             bool dynamic_shape, DenseTensor* out) {
  Ring ring(context);
  phi::DDim dims = out->dims();
  if (dynamic_shape) {
    std::string shape = receive_message(ring.comm, peer);
    dims = phi::DDim(reinterpret_cast<const int64_t*>(shape.data()), shape.size() / sizeof(int64_t));
  }
  put(context, out, dims, dtype, receive_message(ring.comm, peer));
}

void send_part(const Context& context, const DenseTensor& x, int peer, int count, int index) {
  send_message(Ring(context).comm, peer, cut(x, count).at(index));
}

// The other parts keep what the memory held.
void receive_part(const Context& context, int peer, DataType dtype, const std::vector<int>& /*out_shape*/,
                  int count, int index, DenseTensor* out) {
  context.Alloc(out, dtype);
  std::string part = receive_message(Ring(context).comm, peer);
  require(part.size() * count == byte_size(*out) && index >= 0 && index < count, "one of equal parts");
  memcpy(address(*out) + index * part.size(), part.data(), part.size());
}

template <auto function>
void provide_with_counts(const std::string& name, const DataTypes& dtypes) {
  for (DataType dtype : dtypes) {
    phi::Kernel kernel = kernel_of<function>(dtype);
    for (int input : {1, 2}) kernel.InputAt(input).SetDataType(DataType::INT64);
    provide(name, dtype, kernel);
  }
}

Extension offer([](C_DeviceInterface&) {
  DataTypes usual = kFloats;
  usual.insert(usual.end(), {DataType::INT32, DataType::INT64});
  DataTypes real = usual;
  real.insert(real.end(), {DataType::BOOL, DataType::INT8, DataType::UINT8, DataType::INT16});
  DataTypes any = real;
  any.insert(any.end(), {DataType::COMPLEX64, DataType::COMPLEX128});
  provide<&all_reduce>("all_reduce", real);
  provide<&sum_over_ranks>("mp_allreduce_sum", usual);
  provide<&reduce>("reduce", real);
  provide<&reduce_scatter>("reduce_scatter", real);
  provide<&all_gather>("all_gather", any);
  provide<&partial_all_gather>("partial_allgather", usual);
  provide<&all_to_all>("all_to_all", real);
  provide<&broadcast>("broadcast", any);
  provide<&scatter>("c_scatter", usual);
  provide<&barrier>("barrier", {DataType::INT32});
  provide<&concat>("c_concat", usual);
  provide<&split>("c_split", usual);
  provide_with_counts<&route<true>>("global_scatter", usual);
  provide_with_counts<&route<false>>("global_gather", usual);
  provide<&send>("p_send", real);
  provide<&receive>("p_recv", real);
  provide<&send_part>("partial_send", usual);
  provide<&receive_part>("partial_recv", usual);
});

}  // namespace collective_kernels
}  // namespace sim
