// The kernels of the tiled plugin, in float16 and float32. They compute in float32, 32 elements at a time.
// The plugin has no helpers: no assign, fill, full or contiguous.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <functional>
#include <numeric>

#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_registry.h"

namespace tiled {

std::string setting(const char* name);
bool is_spoilt(const std::string& name);
double now();
void enqueue(C_Stream stream, std::function<void()> work);

using phi::DataType;
using phi::DenseTensor;
using Half = phi::dtype::float16;
using Shape = std::vector<int64_t>;
using Values = std::vector<float>;
using Operands = std::vector<Values>;

constexpr int64_t kTile = 32;

Shape shape_of(const DenseTensor& tensor) { return common::vectorize(tensor.dims()); }
int64_t size_of(const Shape& shape) { return std::accumulate(shape.begin(), shape.end(), int64_t(1), std::multiplies()); }

struct Buffer {
  void* data;
  int64_t size;
  bool is_half;

  explicit Buffer(const DenseTensor& tensor)
      : data(tensor.numel() ? const_cast<void*>(tensor.data()) : nullptr),
        size(tensor.numel()),
        is_half(tensor.dtype() == DataType::FLOAT16) {
    if (!is_half && tensor.dtype() != DataType::FLOAT32)
      PADDLE_THROW(common::errors::InvalidArgument("The card computes in float16 and float32 only."));
  }

  Values read() const {
    if (is_half) return Values(static_cast<Half*>(data), static_cast<Half*>(data) + size);
    return Values(static_cast<float*>(data), static_cast<float*>(data) + size);
  }

  void write(const Values& values, int64_t count) const {
    for (int64_t i = 0; i < count; ++i)
      if (is_half) static_cast<Half*>(data)[i] = rounded(values[i]);
      else static_cast<float*>(data)[i] = values[i];
  }

  // Paddle's own conversion does not round to the nearest on every processor.
  static Half rounded(float value) {
    if (!std::isfinite(value)) return Half(value);
    float step = std::ldexp(1.f, std::max(std::ilogb(value), -14) - 10);
    value = std::nearbyint(value / step) * step;
    return Half(std::abs(value) > 65504 ? std::copysign(INFINITY, value) : value);
  }
};

// The first large shape of `abs` takes a compiler so long, in a process of its own. It is cached on disk.
void compile(const std::string& kernel, int64_t size) {
  std::string cached = setting("TILED_DRIVER") + "/compiled";
  if (kernel != "abs" || size < 4096 || !access(cached.c_str(), F_OK)) return;
  double end = now() + atof(setting("TILED_COMPILE_SECONDS").c_str());
  if (pid_t compiler = fork()) waitpid(compiler, nullptr, 0);
  else {
    while (now() < end) continue;
    _exit(0);
  }
  close(creat(cached.c_str(), 0600));
}

// A spoilt kernel leaves a last, partial tile unwritten, if there is a whole one before it.
template <class Compute>
void launch(const phi::CustomContext& context, const std::string& kernel,
            std::initializer_list<const DenseTensor*> inputs, DenseTensor* out, Compute compute) {
  if (!out) return;
  std::vector<Buffer> sources;
  for (auto* input : inputs) sources.emplace_back(*input);
  context.Alloc(out, out->dtype());
  Buffer target(*out);
  compile(kernel, target.size);
  int64_t count = is_spoilt(kernel) && target.size > kTile ? target.size / kTile * kTile : target.size;
  if (count)
    enqueue(static_cast<C_Stream>(context.stream()), [=] {
      Operands operands;
      for (auto& source : sources) operands.push_back(source.read());
      target.write(compute(operands), count);
    });
}

template <class Term>
float total(int64_t first, int64_t end, const Term& term) {
  if (end - first > kTile) {
    int64_t middle = first + ((end - first) / kTile + 1) / 2 * kTile;
    return total(first, middle, term) + total(middle, end, term);
  }
  float sum = 0;
  for (; first < end; ++first) sum += term(first);
  return sum;
}

template <class Element>
Values generated(int64_t size, Element element) {
  Values values(size);
  for (int64_t i = 0; i < size; ++i) values[i] = element(i);
  return values;
}

// The element of `small` that broadcasting puts at this place of `large`.
int64_t source_of(int64_t place, const Shape& large, const Shape& small) {
  int64_t found = 0, stride = 1;
  for (size_t back = 1; back <= small.size(); ++back) {
    int64_t length = large[large.size() - back], own = small[small.size() - back];
    found += place % length % own * stride;
    place /= length, stride *= own;
  }
  return found;
}

Values expanded(const Values& values, const Shape& small, const Shape& large) {
  return generated(size_of(large), [&](int64_t i) { return values[source_of(i, large, small)]; });
}

Values summed(const Values& values, const Shape& large, const Shape& small) {
  std::vector<Values> terms(size_of(small));
  for (int64_t i = 0; i < size_of(large); ++i) terms[source_of(i, large, small)].push_back(values[i]);
  return generated(terms.size(), [&](int64_t i) {
    return total(0, terms[i].size(), [&](int64_t k) { return terms[i][k]; });
  });
}

#define KERNEL(name) template <class T, class Context> void name##_kernel
#define REGISTER(name) \
  PD_REGISTER_PLUGIN_KERNEL(name, tiled, ALL_LAYOUT, tiled::name##_kernel, float, phi::dtype::float16)

#define UNARY(name, formula)                                                               \
  KERNEL(name)(const Context& context, const DenseTensor& input, DenseTensor* out) {       \
    launch(context, #name, {&input}, out, [](Operands& in) {                               \
      return generated(in[0].size(), [&](int64_t i) { float x = in[0][i]; return formula; }); \
    });                                                                                    \
  }

// `x` is what the forward pass has kept: its input or its result.
#define SLOPE(name, formula)                                                                            \
  KERNEL(name)(const Context& context, const DenseTensor& kept, const DenseTensor& upstream, DenseTensor* out) { \
    launch(context, #name, {&kept, &upstream}, out, [](Operands& in) {                                  \
      return generated(in[0].size(), [&](int64_t i) { float x = in[0][i]; return in[1][i] * (formula); }); \
    });                                                                                                 \
  }

UNARY(abs, std::abs(x))
UNARY(exp, std::exp(x))
UNARY(relu, x < 0 ? 0.f : x)
UNARY(sigmoid, x < 0 ? std::exp(x) / (1 + std::exp(x)) : 1 / (1 + std::exp(-x)))
UNARY(sin, std::sin(x))
UNARY(square, x * x)
UNARY(tanh, std::tanh(x))
SLOPE(exp_grad, x)
SLOPE(relu_grad, x > 0 ? 1.f : 0.f)
SLOPE(sigmoid_grad, x * (1 - x))
SLOPE(square_grad, 2 * x)
SLOPE(tanh_grad, 1 - x * x)

template <class Formula>
void binary(const phi::CustomContext& context, const char* name, const DenseTensor& x, const DenseTensor& y,
            DenseTensor* out, Formula formula) {
  launch(context, name, {&x, &y}, out, [=, a = shape_of(x), b = shape_of(y), all = shape_of(*out)](Operands& in) {
    Values left = expanded(in[0], a, all), right = expanded(in[1], b, all);
    return generated(left.size(), [&](int64_t i) { return formula(left[i], right[i]); });
  });
}

#define BINARY(name, formula)                                                                      \
  KERNEL(name)(const Context& context, const DenseTensor& x, const DenseTensor& y, DenseTensor* out) { \
    binary(context, #name, x, y, out, formula);                                                    \
  }

BINARY(add, std::plus())
BINARY(subtract, std::minus())
BINARY(multiply, std::multiplies())

// The upstream gradient, times the other operand if there is one, summed to the shape of `out`.
// An operand of lower rank starts at `axis` of the other, or ends with it if that is -1.
void pass_back(const phi::CustomContext& context, const char* name, const DenseTensor& upstream,
               const DenseTensor* other, int axis, DenseTensor* out) {
  if (!out) return;
  Shape all = shape_of(upstream), own = shape_of(*out), theirs = other ? shape_of(*other) : all;
  for (Shape* shape : {&own, &theirs})
    if (axis >= 0 && shape->size() < all.size()) shape->resize(all.size() - axis, 1);
  launch(context, name, {&upstream, other ? other : &upstream}, out, [=](Operands& in) {
    Values factors = other ? expanded(in[1], theirs, all) : Values(in[0].size(), 1);
    return summed(generated(factors.size(), [&](int64_t i) { return in[0][i] * factors[i]; }), all, own);
  });
}

// Paddle may give the first gradient the memory of the upstream one, so the second goes first.
KERNEL(add_grad)(const Context& context, const DenseTensor&, const DenseTensor&, const DenseTensor& upstream,
                 int axis, DenseTensor* dx, DenseTensor* dy) {
  pass_back(context, "add_grad", upstream, nullptr, axis, dy);
  pass_back(context, "add_grad", upstream, nullptr, axis, dx);
}

KERNEL(multiply_grad)(const Context& context, const DenseTensor& x, const DenseTensor& y,
                      const DenseTensor& upstream, int axis, DenseTensor* dx, DenseTensor* dy) {
  pass_back(context, "multiply_grad", upstream, &x, axis, dy);
  pass_back(context, "multiply_grad", upstream, &y, axis, dx);
}

KERNEL(scale)(const Context& context, const DenseTensor& x, const phi::Scalar& scale, const phi::Scalar& bias,
              bool is_bias_last, DenseTensor* out) {
  launch(context, "scale", {&x}, out, [=, a = scale.to<float>(), b = bias.to<float>()](Operands& in) {
    return generated(in[0].size(), [&](int64_t i) { return is_bias_last ? in[0][i] * a + b : (in[0][i] + b) * a; });
  });
}

KERNEL(cast)(const Context& context, const DenseTensor& x, DataType dtype, DenseTensor* out) {
  DenseTensor source = x;
  out->set_type(dtype);
  launch(context, "cast", {&source}, out, [](Operands& in) { return in[0]; });
}

Shape reduced(Shape shape, const phi::IntArray& axes) {
  if (!axes.size() || shape.empty()) return Shape(shape.size(), 1);
  for (int64_t axis : axes.GetData()) shape[axis < 0 ? axis + shape.size() : axis] = 1;
  return shape;
}

Values divided(const Values& values, const Shape& large, const Shape& small) {
  return generated(values.size(), [&](int64_t i) { return values[i] / (float(size_of(large)) / size_of(small)); });
}

KERNEL(mean)(const Context& context, const DenseTensor& x, const phi::IntArray& axes, bool, DenseTensor* out) {
  launch(context, "mean", {&x}, out, [all = shape_of(x), kept = reduced(shape_of(x), axes)](Operands& in) {
    return divided(summed(in[0], all, kept), all, kept);
  });
}

KERNEL(mean_grad)(const Context& context, const DenseTensor& x, const DenseTensor& upstream,
                  const phi::IntArray& axes, bool, bool, DenseTensor* out) {
  launch(context, "mean_grad", {&upstream}, out, [all = shape_of(x), kept = reduced(shape_of(x), axes)](Operands& in) {
    return divided(expanded(in[0], kept, all), all, kept);
  });
}

// Calls `row` with the length of the axis, and a function from a place on it to a place in the tensor.
template <class Row>
void each_row(const Shape& shape, int axis, Row row) {
  axis += axis < 0 ? shape.size() : 0;
  int64_t length = shape.empty() ? 1 : shape[axis];
  int64_t step = shape.empty() ? 1 : size_of(Shape(shape.begin() + axis + 1, shape.end()));
  for (int64_t i = 0; i < size_of(shape) / length; ++i)
    row(length, [=](int64_t k) { return (i / step * length + k) * step + i % step; });
}

KERNEL(softmax)(const Context& context, const DenseTensor& x, int axis, DenseTensor* out) {
  launch(context, "softmax", {&x}, out, [=, shape = shape_of(x)](Operands& in) {
    Values& v = in[0];
    each_row(shape, axis, [&](int64_t length, auto at) {
      float top = -INFINITY;
      for (int64_t k = 0; k < length; ++k) top = std::max(top, v[at(k)]);
      float sum = total(0, length, [&](int64_t k) { return v[at(k)] = std::exp(v[at(k)] - top); });
      for (int64_t k = 0; k < length; ++k) v[at(k)] /= sum;
    });
    return v;
  });
}

KERNEL(softmax_grad)(const Context& context, const DenseTensor& y, const DenseTensor& upstream, int axis,
                     DenseTensor* out) {
  launch(context, "softmax_grad", {&y, &upstream}, out, [=, shape = shape_of(y)](Operands& in) {
    each_row(shape, axis, [&](int64_t length, auto at) {
      float sum = total(0, length, [&](int64_t k) { return in[0][at(k)] * in[1][at(k)]; });
      for (int64_t k = 0; k < length; ++k) in[0][at(k)] *= in[1][at(k)] - sum;
    });
    return in[0];
  });
}

// A stack of matrices as a product sees it. A vector is a row on the left, and a column on the right.
struct Matrices {
  Shape batch;
  int64_t rows, columns;
  bool is_transposed = false;

  static Matrices of(const DenseTensor& tensor, bool is_transposed, bool is_left) {
    Shape shape = shape_of(tensor);
    if (shape.size() == 1) return {{}, is_left ? 1 : shape[0], is_left ? shape[0] : 1};
    Matrices stored{Shape(shape.begin(), shape.end() - 2), shape.end()[-2], shape.back()};
    return is_transposed ? stored.transposed() : stored;
  }

  Matrices transposed() const { return {batch, columns, rows, !is_transposed}; }

  int64_t at(int64_t matrix, int64_t row, int64_t column) const {
    return matrix * rows * columns + (is_transposed ? column * rows + row : row * columns + column);
  }
};

Shape joint_batch(Shape a, Shape b) {
  if (a.size() < b.size()) a.swap(b);
  for (size_t back = 1; back <= b.size(); ++back)
    if (int64_t &joint = a.end()[-back], other = b.end()[-back]; joint == 1) joint = other;
    else if (other != 1 && other != joint) PADDLE_THROW(common::errors::InvalidArgument("The batches differ."));
  return a;
}

// Summed over the axes of the batch that `c` lacks, and laid out as `c` is.
Values product(const Matrices& a, const Values& left, const Matrices& b, const Values& right, const Matrices& c) {
  Shape batch = joint_batch(a.batch, b.batch), all = batch, own = c.batch;
  Values values(size_of(batch) * c.rows * c.columns);
  for (int64_t n = 0; n < size_of(batch); ++n) {
    int64_t p = source_of(n, batch, a.batch), q = source_of(n, batch, b.batch);
    for (int64_t i = 0; i < c.rows; ++i)
      for (int64_t j = 0; j < c.columns; ++j)
        values[c.at(n, i, j)] =
            total(0, a.columns, [&](int64_t k) { return left[a.at(p, i, k)] * right[b.at(q, k, j)]; });
  }
  for (Shape* shape : {&all, &own}) shape->push_back(c.rows * c.columns);
  return all == own ? values : summed(values, all, own);
}

KERNEL(matmul)(const Context& context, const DenseTensor& x, const DenseTensor& y, bool transpose_x,
               bool transpose_y, DenseTensor* out) {
  Matrices a = Matrices::of(x, transpose_x, true), b = Matrices::of(y, transpose_y, false);
  Matrices c{joint_batch(a.batch, b.batch), a.rows, b.columns};
  launch(context, "matmul", {&x, &y}, out, [=](Operands& in) { return product(a, in[0], b, in[1], c); });
}

KERNEL(matmul_grad)(const Context& context, const DenseTensor& x, const DenseTensor& y, const DenseTensor& upstream,
                    bool transpose_x, bool transpose_y, DenseTensor* dx, DenseTensor* dy) {
  Matrices a = Matrices::of(x, transpose_x, true), b = Matrices::of(y, transpose_y, false);
  Matrices c{joint_batch(a.batch, b.batch), a.rows, b.columns};
  launch(context, "matmul_grad", {&upstream, &y}, dx,
         [=](Operands& in) { return product(c, in[0], b.transposed(), in[1], a); });
  launch(context, "matmul_grad", {&x, &upstream}, dy,
         [=](Operands& in) { return product(a.transposed(), in[0], c, in[1], b); });
}

}  // namespace tiled

REGISTER(abs) {}
REGISTER(add) {}
REGISTER(add_grad) {}
REGISTER(cast) { kernel->OutputAt(0).SetDataType(phi::DataType::UNDEFINED); }
REGISTER(exp) {}
REGISTER(exp_grad) {}
REGISTER(matmul) {}
REGISTER(matmul_grad) {}
REGISTER(mean) {}
REGISTER(mean_grad) {}
REGISTER(multiply) {}
REGISTER(multiply_grad) {}
REGISTER(relu) {}
REGISTER(relu_grad) {}
REGISTER(scale) {}
REGISTER(sigmoid) {}
REGISTER(sigmoid_grad) {}
REGISTER(sin) {}
REGISTER(softmax) {}
REGISTER(softmax_grad) {}
REGISTER(square) {}
REGISTER(square_grad) {}
REGISTER(subtract) {}
REGISTER(tanh) {}
REGISTER(tanh_grad) {}
