// What the provided kernels share.
#include "provide.h"

namespace sim {

bool given(const Optional& tensor) { return tensor && has_values(*tensor); }

Numbers read(const DenseTensor& tensor) {
  Values stored = values(tensor);
  Numbers numbers(std::max<int64_t>(tensor.numel(), 0));
  for (int64_t i = 0; i < stored.size; ++i) numbers[i] = stored.get(i);
  return numbers;
}

Numbers read(const Optional& tensor, int64_t size, double otherwise) {
  if (!given(tensor)) return Numbers(size, otherwise);
  require(tensor->numel() == size, "an optional input to match the others in size");
  return read(*tensor);
}

void write(const Context& context, DenseTensor* out, const phi::DDim& dims, DataType dtype,
           const Numbers& numbers) {
  if (!out) return;
  context.Alloc(&out->Resize(dims), dtype);
  Values stored = values(*out);
  for (int64_t i = 0; i < stored.size; ++i) stored.set(i, numbers.at(i));
}

void write_like(const Context& context, DenseTensor* out, const DenseTensor& like, const Numbers& numbers) {
  write(context, out, like.dims(), like.dtype(), numbers);
}

void append(Numbers& numbers, const Numbers& more) {
  numbers.insert(numbers.end(), more.begin(), more.end());
}

int64_t last_length(const DenseTensor& tensor) { return tensor.dims().at(tensor.dims().size() - 1); }

int64_t leading_size(const DenseTensor& tensor) {
  return common::flatten_to_2d(tensor.dims(), tensor.dims().size() - 1)[0];
}

DataType statistics_dtype(DataType dtype) { return is_half(dtype) ? DataType::FLOAT32 : dtype; }

Numbers dequantise(const DenseTensor& x, const Optional& scales, const Optional& bias) {
  int64_t width = last_length(x);
  Numbers numbers = read(x), factors = read(scales, width, 1), terms = read(bias, width, 0);
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = numbers[i] * factors[i % width] + terms[i % width];
  return numbers;
}

DataType dequantised_dtype(const DenseTensor& x, const std::string& compute_dtype) {
  if (x.dtype() != DataType::INT32) return x.dtype();
  if (compute_dtype == "fp16") return DataType::FLOAT16;
  if (compute_dtype == "bf16") return DataType::BFLOAT16;
  require(compute_dtype == "fp32", "a compute_dtype of fp16, bf16 or fp32 for an int32 input");
  return DataType::FLOAT32;
}

double activate(const std::string& activation, double x) {
  if (activation == "relu") return x < 0 ? 0 : x;
  if (activation == "gelu") return x * std::erfc(-x / std::sqrt(2)) / 2;
  if (activation == "sigmoid") return 1 / (1 + std::exp(-x));
  if (activation == "swish") return x / (1 + std::exp(-x));
  not_simulated(activation != "none" && activation != "identity" && !activation.empty(), "this activation");
  return x;
}

void require(bool holds, const char* what) {
  if (!holds) PADDLE_THROW(common::errors::InvalidArgument("This kernel needs %s.", what));
}

void not_simulated(bool asked_for, const char* what) {
  if (asked_for) PADDLE_THROW(common::errors::Unimplemented("The simulated NPU's kernel lacks %s.", what));
}

}  // namespace sim
