// Kernels whose time on Paddle's CPU grows with the square of an axis, which is too slow for real sizes.
#include "provide.h"

namespace sim {
namespace {

// Some of a tensor's axes. It needs no memory for each element, of which there may be 2^31.
struct Axes {
  std::vector<std::pair<int64_t, int64_t>> steps;  // length and stride, innermost first
  int64_t size = 1;

  int64_t offset(int64_t index) const {
    if (steps.size() == 1) return index * steps[0].second;
    int64_t at = 0;
    for (auto [length, stride] : steps) at += index % length * stride, index /= length;
    return at;
  }
};

// Calls `visit(result, each)` for each result of reducing these axes, where `each(f)` calls f with the place of every
// element that goes into it. No axes means all of them.
template <typename Visit>
void for_groups(const DenseTensor& x, const std::vector<int64_t>& axes, Visit visit) {
  int rank = x.dims().size();
  std::vector<bool> is_reduced(rank, axes.empty());
  for (int64_t axis : axes) {
    require(axis >= -std::max(rank, 1) && axis < std::max(rank, 1), "an axis within the rank");
    if (rank) is_reduced[(axis + rank) % rank] = true;
  }
  Axes kept, reduced;
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; stride *= x.dims()[axis--]) {
    Axes& part = is_reduced[axis] ? reduced : kept;
    part.steps.emplace_back(x.dims()[axis], stride);
    part.size *= x.dims()[axis];
  }
  for (int64_t result = 0; result < kept.size && reduced.size; ++result) {
    int64_t first = kept.offset(result);
    visit(result, [&](auto use) {
      for (int64_t i = 0; i < reduced.size; ++i) use(first + reduced.offset(i));
    });
  }
}

void log_softmax(const Context& context, const DenseTensor& x, int axis, DenseTensor* out) {
  Numbers y = read(x);
  for_groups(x, {axis}, [&](int64_t, auto each) {
    double largest = -INFINITY, sum = 0;
    each([&](int64_t i) { largest = std::max(largest, y[i]); });
    each([&](int64_t i) { sum += std::exp(y[i] -= largest); });
    each([&](int64_t i) { y[i] -= std::log(sum); });
  });
  write_like(context, out, x, y);
}

void log_softmax_grad(const Context& context, const DenseTensor& out, const DenseTensor& upstream, int axis,
                      DenseTensor* x_grad) {
  Numbers y = read(out), gradient = read(upstream);
  for_groups(out, {axis}, [&](int64_t, auto each) {
    double sum = 0;
    each([&](int64_t i) { sum += gradient[i]; });
    each([&](int64_t i) { gradient[i] -= std::exp(y[i]) * sum; });
  });
  write_like(context, x_grad, out, gradient);
}

// Equal extremes share the gradient, as on Paddle's CPU.
void extreme_grad(const Context& context, const DenseTensor& x, const DenseTensor& out, const DenseTensor& upstream,
                  const std::vector<int64_t>& axes, bool /*keep_dim*/, bool reduce_all, DenseTensor* x_grad) {
  context.Alloc(&x_grad->Resize(x.dims()), x.dtype());
  Values inputs = values(x), extremes = values(out), given = values(upstream), gradient = values(*x_grad);
  for_groups(x, reduce_all ? std::vector<int64_t>{} : axes, [&](int64_t result, auto each) {
    auto wins = [&, extreme = extremes.get(result)](int64_t i) { return inputs.get(i) == extreme; };
    int64_t ties = 0;
    each([&](int64_t i) { ties += wins(i); });
    each([&](int64_t i) { gradient.set(i, wins(i) ? given.get(result) / ties : 0); });
  });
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
