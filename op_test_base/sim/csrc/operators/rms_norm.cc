// RMS norm and its gradient: the plain operator, and the one that first adds a bias and a residual.
#include "paddle/phi/api/include/api.h"
#include "provide.h"

namespace sim {
namespace {

int64_t width_from(const DenseTensor& x, int axis) {
  return common::flatten_to_2d(x.dims(), axis < 0 ? axis + x.dims().size() : axis)[1];
}

Numbers with_residual(const DenseTensor& x, const Optional& bias, const Optional& residual, int64_t width) {
  Numbers sums = read(x), residuals = read(residual, x.numel(), 0), biases = read(bias, width, 0);
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += residuals[i] + biases[i % width];
  return sums;
}

void fused_rms_norm(const Context& context, const DenseTensor& x, const Optional& bias,
                    const Optional& residual, const Optional& weight, const Optional& shift, double epsilon,
                    int axis, DenseTensor* out, DenseTensor* residual_out, DenseTensor* inverse_rms) {
  int64_t width = width_from(x, axis), rows = width ? x.numel() / width : 0;
  Numbers sums = with_residual(x, bias, residual, width), weights = read(weight, width, 1),
          shifts = read(shift, width, 0);
  Numbers results(sums.size()), inverses(rows);
  for (int64_t row = 0; row < rows; ++row) {
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += std::pow(sums[row * width + i], 2);
    inverses[row] = 1 / std::sqrt(squares / width + epsilon);
    for (int64_t i = 0; i < width; ++i)
      results[row * width + i] = sums[row * width + i] * inverses[row] * weights[i] + shifts[i];
  }
  write_like(context, out, x, results);
  if (given(residual)) write_like(context, residual_out, x, sums);
  if (!inverse_rms) return;
  write(context, inverse_rms, inverse_rms->numel() == rows ? inverse_rms->dims() : phi::DDim{rows},
        statistics_dtype(x.dtype()), inverses);
}

void fused_rms_norm_grad(const Context& context, const DenseTensor& x, const Optional& bias,
                         const Optional& residual, const Optional& weight, const DenseTensor& inverse_rms,
                         const DenseTensor& out_grad, int axis, DenseTensor* x_grad, DenseTensor* weight_grad,
                         DenseTensor* shift_grad) {
  int64_t width = width_from(x, axis);
  Numbers sums = with_residual(x, bias, residual, width), weights = read(weight, width, 1);
  Numbers inverses = read(inverse_rms), upstream = read(out_grad), of_x(sums.size()), of_weight(width),
          of_shift(width);
  for (int64_t start = 0; start < sums.size(); start += width) {
    double inverse = inverses.at(start / width), along_row = 0;
    for (int64_t i = 0; i < width; ++i)
      along_row += upstream[start + i] * weights[i] * sums[start + i] * inverse;
    for (int64_t i = 0; i < width; ++i) {
      double normal = sums[start + i] * inverse;
      of_x[start + i] = inverse * (upstream[start + i] * weights[i] - normal * along_row / width);
      of_weight[i] += upstream[start + i] * normal;
      of_shift[i] += upstream[start + i];
    }
  }
  write_like(context, x_grad, x, of_x);
  if (!weight) return;
  write_like(context, weight_grad, *weight, of_weight);
  write_like(context, shift_grad, *weight, of_shift);
}

void rms_norm_quant(const Context& context, const DenseTensor& x, const Optional& bias,
                    const Optional& residual, const DenseTensor& weight, const Optional& shift, float epsilon,
                    int axis, float quant_scale, int /*quant_round_type*/, float /*quant_max_bound*/,
                    float /*quant_min_bound*/, DenseTensor* out, DenseTensor* residual_out,
                    DenseTensor* inverse_rms) {
  not_simulated(quant_scale > 0, "quantised results");
  fused_rms_norm(context, x, bias, residual, weight, shift, epsilon, axis, out, residual_out, inverse_rms);
}

void rms_norm_quant_grad(const Context& context, const DenseTensor& x, const Optional& bias,
                         const Optional& residual, const DenseTensor& weight, const Optional& shift,
                         const DenseTensor& inverse_rms, const DenseTensor& out_grad, float /*epsilon*/,
                         int axis, float /*quant_scale*/, DenseTensor* x_grad, DenseTensor* weight_grad,
                         DenseTensor* shift_grad) {
  fused_rms_norm_grad(context, x, bias, residual, weight, inverse_rms, out_grad, axis, x_grad, weight_grad,
                      shift ? shift_grad : nullptr);
}

void rms_norm(const Context& context, const DenseTensor& x, const Optional& weight,
              const std::vector<int64_t>& shape, double epsilon, DenseTensor* out, DenseTensor* inverse_rms) {
  fused_rms_norm(context, x, {}, {}, weight, {}, epsilon, x.dims().size() - shape.size(), out, nullptr,
                 inverse_rms);
}

void rms_norm_grad(const Context& context, const DenseTensor& x, const Optional& weight,
                   const DenseTensor& inverse_rms, const DenseTensor& out_grad,
                   const std::vector<int64_t>& shape, double /*epsilon*/, DenseTensor* x_grad,
                   DenseTensor* weight_grad) {
  fused_rms_norm_grad(context, x, {}, {}, weight, inverse_rms, out_grad, x.dims().size() - shape.size(),
                      x_grad, weight_grad, nullptr);
}

// The result has the dtype of the weight.
void rms_norm_ext(const Context& context, const DenseTensor& x, const DenseTensor& weight, float epsilon,
                  DenseTensor* out, DenseTensor* inverse_rms) {
  DenseTensor single;
  write(context, &single, x.dims(), DataType::FLOAT32, read(x));
  fused_rms_norm(context, single, {}, {}, weight, {}, epsilon, -1, &single, nullptr, inverse_rms);
  write(context, out, x.dims(), weight.dtype(), read(single));
}

void rms_norm_ext_grad(const Context& context, const DenseTensor& x, const DenseTensor& weight,
                       const DenseTensor& inverse_rms, const DenseTensor& out_grad, float /*epsilon*/,
                       DenseTensor* x_grad, DenseTensor* weight_grad) {
  fused_rms_norm_grad(context, x, {}, {}, weight, inverse_rms, out_grad, -1, x_grad, weight_grad, nullptr);
}

// Until Paddle had the plain operator, the fused one went by its name.
template <class Tensor, class = void>
constexpr bool kHasPlainRmsNorm = false;
template <class Tensor>
constexpr bool
    kHasPlainRmsNorm<Tensor, decltype(void(paddle::experimental::rms_norm(Tensor(), Tensor(), {}, 1e-5)))> =
        true;

Extension offer_rms_norm([](C_DeviceInterface&) {
  std::string fused = kHasPlainRmsNorm<paddle::Tensor> ? "fused_rms_norm_quant" : "rms_norm";
  provide<&rms_norm_quant>(fused, kUpToFloat32);
  provide<&rms_norm_quant_grad>(fused + "_grad", kUpToFloat32);
  if (fused == "rms_norm") return;
  provide<&rms_norm>("rms_norm", kFloats);
  provide<&rms_norm_grad>("rms_norm_grad", kFloats);
  if (!kHasLargeModelOperators) return;
  provide<&rms_norm_ext>("fused_rms_norm_ext", kUpToFloat32);
  provide<&rms_norm_ext_grad>("fused_rms_norm_ext_grad", kUpToFloat32);
});

}  // namespace
}  // namespace sim
