// Kernels whose time on Paddle's CPU grows with the square of an axis, which is too slow for real sizes.
#include "provide.h"

namespace sim {
namespace {

// For each element, the place of its result when these axes are reduced. No axes means all of them.
std::vector<int64_t> groups_of(const DenseTensor& x, const std::vector<int64_t>& axes) {
  int rank = x.dims().size();
  std::vector<bool> reduced(rank, axes.empty());
  for (int64_t axis : axes) {
    require(axis >= -std::max(rank, 1) && axis < std::max(rank, 1), "an axis within the rank");
    if (rank) reduced[(axis + rank) % rank] = true;
  }
  std::vector<int64_t> groups(x.numel());
  int64_t inner = 1, scale = 1;
  for (int axis = rank - 1; axis >= 0; inner *= x.dims()[axis--]) {
    if (reduced[axis]) continue;
    for (size_t i = 0; i < groups.size(); ++i) groups[i] += i / inner % x.dims()[axis] * scale;
    scale *= x.dims()[axis];
  }
  return groups;
}

void log_softmax(const Context& context, const DenseTensor& x, int axis, DenseTensor* out) {
  auto groups = groups_of(x, {axis});
  Numbers y = read(x), largest(y.size(), -INFINITY), sums(y.size());
  for (size_t i = 0; i < y.size(); ++i) largest[groups[i]] = std::max(largest[groups[i]], y[i]);
  for (size_t i = 0; i < y.size(); ++i) sums[groups[i]] += std::exp(y[i] -= largest[groups[i]]);
  for (size_t i = 0; i < y.size(); ++i) y[i] -= std::log(sums[groups[i]]);
  write_like(context, out, x, y);
}

void log_softmax_grad(const Context& context, const DenseTensor& out, const DenseTensor& upstream, int axis,
                      DenseTensor* x_grad) {
  auto groups = groups_of(out, {axis});
  Numbers y = read(out), gradient = read(upstream), sums(y.size());
  for (size_t i = 0; i < y.size(); ++i) sums[groups[i]] += gradient[i];
  for (size_t i = 0; i < y.size(); ++i) gradient[i] -= std::exp(y[i]) * sums[groups[i]];
  write_like(context, x_grad, out, gradient);
}

// Equal extremes share the gradient, as on Paddle's CPU.
void extreme_grad(const Context& context, const DenseTensor& x, const DenseTensor& out, const DenseTensor& upstream,
                  const std::vector<int64_t>& axes, bool /*keep_dim*/, bool reduce_all, DenseTensor* x_grad) {
  auto groups = groups_of(x, reduce_all ? std::vector<int64_t>{} : axes);
  context.Alloc(&x_grad->Resize(x.dims()), x.dtype());
  Values inputs = values(x), extremes = values(out), given = values(upstream), gradient = values(*x_grad);
  std::vector<int64_t> ties(extremes.size);
  auto wins = [&](int64_t i) { return inputs.get(i) == extremes.get(groups[i]); };
  for (int64_t i = 0; i < inputs.size; ++i) ties[groups[i]] += wins(i);
  for (int64_t i = 0; i < inputs.size; ++i) gradient.set(i, wins(i) ? given.get(groups[i]) / ties[groups[i]] : 0);
}

void max_grad(const Context& context, const DenseTensor& x, const DenseTensor& out, const DenseTensor& upstream,
              const phi::IntArray& axes, bool keep_dim, bool reduce_all, DenseTensor* x_grad) {
  extreme_grad(context, x, out, upstream, axes.GetData(), keep_dim, reduce_all, x_grad);
}

template <auto function>
void replace(const std::string& name) {
  for (auto& [key, _] : phi::KernelFactory::Instance().kernels().at(name))
    if (key.backend() == phi::Backend::CPU) provide<function>(name, {key.dtype()});
}

Extension offer_long_axes([](C_DeviceInterface&) {
  replace<&log_softmax>("log_softmax");
  replace<&log_softmax_grad>("log_softmax_grad");
  for (auto name : {"max_grad", "min_grad"}) replace<&max_grad>(name);
  for (auto name : {"amax_grad", "amin_grad"}) replace<&extreme_grad>(name);
});

}  // namespace
}  // namespace sim
