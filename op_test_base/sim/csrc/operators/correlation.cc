// FlowNet's correlation of two images, and its gradient.
#include "provide.h"

namespace sim {
namespace correlation {

struct Geometry {
  int pad, window, reach, stride, step;

  // Calls `term` with the places of two pixels and of the result that their product adds to.
  template <class Term>
  void each_product(const phi::DDim& image, const phi::DDim& out, Term term) const {
    int64_t channels = image[1], height = image[2], width = image[3];
    int64_t steps = reach / step, side = 2 * steps + 1, radius = (window - 1) / 2;
    auto inside = [&](int64_t y, int64_t x) { return y >= 0 && y < height && x >= 0 && x < width; };
    for (int64_t at = 0; at < common::product(out); ++at) {
      int64_t shift = at / (out[2] * out[3]) % out[1], item = at / (out[1] * out[2] * out[3]);
      int64_t down = (shift / side - steps) * step, right = (shift % side - steps) * step;
      int64_t row = at / out[3] % out[2] * stride + reach - pad, column = at % out[3] * stride + reach - pad;
      for (int64_t y = row - radius; y <= row + radius; ++y)
        for (int64_t x = column - radius; x <= column + radius; ++x)
          for (int64_t c = 0; c < channels && inside(y, x) && inside(y + down, x + right); ++c) {
            int64_t first = ((item * channels + c) * height + y) * width + x;
            term(first, first + down * width + right, at);
          }
    }
  }
};

void forward(const Context& context, const DenseTensor& first, const DenseTensor& second, int pad, int window,
             int reach, int stride, int step, int /*corr_type_multiply*/, DenseTensor* out) {
  Numbers a = read(first), b = read(second), means(out->numel());
  double terms = window * window * first.dims()[1];
  Geometry{pad, window, reach, stride, step}.each_product(
      first.dims(), out->dims(), [&](int64_t i, int64_t j, int64_t at) { means[at] += a[i] * b[j] / terms; });
  write(context, out, out->dims(), first.dtype(), means);
}

void backward(const Context& context, const DenseTensor& first, const DenseTensor& second,
              const DenseTensor& out_grad, int pad, int window, int reach, int stride, int step,
              int /*corr_type_multiply*/, DenseTensor* first_grad, DenseTensor* second_grad) {
  Numbers a = read(first), b = read(second), upstream = read(out_grad), of_a(a.size()), of_b(b.size());
  double terms = window * window * first.dims()[1];
  Geometry{pad, window, reach, stride, step}.each_product(
      first.dims(), out_grad.dims(), [&](int64_t i, int64_t j, int64_t at) {
        of_a[i] += upstream[at] * b[j] / terms;
        of_b[j] += upstream[at] * a[i] / terms;
      });
  write_like(context, first_grad, first, of_a);
  write_like(context, second_grad, second, of_b);
}

Extension offer([](C_DeviceInterface&) {
  provide<&forward>("correlation", kFloats);
  provide<&backward>("correlation_grad", kFloats);
});

}  // namespace correlation
}  // namespace sim
