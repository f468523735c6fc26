// Forms of convolution that the CPU lacks: two second gradients, and the transposed one with a bias.
#include "wide.h"

namespace sim {
namespace conv_forms {

using Ints = std::vector<int>;

void depthwise_double_grad(const Context& context, const DenseTensor& x, const DenseTensor& filter,
                           const DenseTensor& upstream, const Optional& ddx, const Optional& ddfilter,
                           const Ints& strides, const Ints& paddings, const std::string& algorithm, int groups,
                           const Ints& dilations, const std::string& layout, DenseTensor* dx, DenseTensor* dfilter,
                           DenseTensor* ddout) {
  DenseTensor in[] = {wide::copy(context, x), wide::copy(context, filter), wide::copy(context, upstream),
                      wide::copy(context, ddx.get_ptr(), x.dims()),
                      wide::copy(context, ddfilter.get_ptr(), filter.dims())};
  DenseTensor out[] = {wide::zeros(context, x.dims()), wide::zeros(context, filter.dims()),
                       wide::zeros(context, upstream.dims())};
  if (x.numel())  // it divides by the size of the batch
    wide::run("conv2d_double_grad", context, {{in}, {in + 1}, {in + 2}, {in + 3}, {in + 4}},
              {strides, paddings, algorithm, dilations, groups, layout}, {{out}, {out + 1}, {out + 2}});
  write_like(context, dx, x, read(out[0]));
  write_like(context, dfilter, filter, read(out[1]));
  write_like(context, ddout, upstream, read(out[2]));
}

Numbers transposed(const Context& context, const DenseTensor& x, const DenseTensor& filter,
                   const std::vector<phi::Attribute>& attributes, const phi::DDim& dims) {
  DenseTensor out = wide::zeros(context, dims);
  wide::run("conv2d_transpose", context, {{&x}, {&filter}}, attributes, {{&out}});
  return read(out);
}

// The operator is linear in each operand, so its own kernels give every term.
void transposed_double_grad(const Context& context, const DenseTensor& x, const DenseTensor& filter,
                            const DenseTensor& upstream, const DenseTensor& ddx, const DenseTensor& ddfilter,
                            const Ints& strides, const Ints& paddings, const Ints& output_padding,
                            const phi::IntArray& output_size, const std::string& algorithm, int groups,
                            const Ints& dilations, const std::string& layout, DenseTensor* dx,
                            DenseTensor* dfilter, DenseTensor* ddout) {
  std::vector<phi::Attribute> attributes{strides,   paddings, output_padding, output_size,
                                         algorithm, groups,   dilations,      layout};
  DenseTensor of_x = wide::copy(context, &ddx, x.dims()), of_filter = wide::copy(context, &ddfilter, filter.dims());
  DenseTensor dout = wide::copy(context, upstream);
  DenseTensor out[] = {wide::zeros(context, x.dims()), wide::zeros(context, filter.dims())};
  wide::run("conv2d_transpose_grad", context, {{&of_x}, {&of_filter}, {&dout}}, attributes, {{out}, {out + 1}});
  Numbers sums = transposed(context, of_x, wide::copy(context, filter), attributes, dout.dims());
  Numbers terms = transposed(context, wide::copy(context, x), of_filter, attributes, dout.dims());
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += terms[i];
  write_like(context, dx, x, read(out[0]));
  write_like(context, dfilter, filter, read(out[1]));
  write_like(context, ddout, upstream, sums);
}

void transposed_with_bias(const Context& context, const DenseTensor& x, const DenseTensor& filter,
                          const Optional& bias, const Ints& strides, const Ints& paddings,
                          const Ints& output_padding, const phi::IntArray& output_size,
                          const std::string& algorithm, int groups, const Ints& dilations,
                          const std::string& layout, DenseTensor* out) {
  phi::DDim dims = out->dims();
  Numbers sums = transposed(context, wide::copy(context, x), wide::copy(context, filter),
                            {strides, paddings, output_padding, output_size, algorithm, groups, dilations, layout},
                            dims);
  int64_t channels = dims[layout == "NHWC" ? 3 : 1], run = layout == "NHWC" ? 1 : dims[2] * dims[3];
  Numbers biases = read(bias, channels, 0);
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += biases[i / run % channels];
  write(context, out, dims, x.dtype(), sums);
}

Extension offer([](C_DeviceInterface&) {
  provide<&depthwise_double_grad>("depthwise_conv2d_double_grad", kFloats);
  provide<&transposed_double_grad>("conv2d_transpose_double_grad", kFloats);
  provide<&transposed_with_bias>("conv2d_transpose_bias", kUpToFloat32);
});

}  // namespace conv_forms
}  // namespace sim
