// Quantisation to float8 in blocks of 128, and products of float8 matrices.
#include "matrix.h"
#include "paddle/phi/common/float8_e4m3fn.h"

namespace sim::float8 {

using Code = phi::dtype::float8_e4m3fn;
constexpr DataType kCodes = DataType::FLOAT8_E4M3FN;
constexpr int64_t kBlock = 128;

// Values takes a float8 for a byte.
Matrix decoded(const DenseTensor& x) {
  Matrix matrix(x);
  Code code;
  if (x.dtype() == kCodes)
    for (double& number : matrix.numbers) code.x = uint8_t(number), number = float(code);
  return matrix;
}

// On the CPU, Paddle's conversion turns NaN into 448.
uint8_t encoded(float value) { return std::isnan(value) ? 0x7f : Code(value).x; }

struct Quantised {
  // A block has `height` rows and 128 columns. It is scaled in float32, so that its largest value fits 448.
  Quantised(const Matrix& x, int64_t height, float least, bool by_powers_of_two)
      : codes(x.rows, x.columns), scales((x.rows + height - 1) / height, (x.columns + kBlock - 1) / kBlock) {
    for (int64_t row = 0; row < x.rows; ++row)
      for (int64_t column = 0; column < x.columns; ++column) {
        double& largest = scales.at(row / height, column / kBlock);
        largest = std::fmax(largest, std::fabs(x.at(row, column)));
      }
    for (double& scale : scales.numbers) {
      float largest = std::fmax(scale, least), factor = largest ? 448 / largest : 1;
      scale = by_powers_of_two ? std::ldexp(1.f, std::ilogb(factor)) : factor;
    }
    for (int64_t row = 0; row < x.rows; ++row)
      for (int64_t column = 0; column < x.columns; ++column)
        codes.at(row, column) = encoded(x.at(row, column) * scales.at(row / height, column / kBlock));
    for (double& scale : scales.numbers) scale = 1 / scale;
  }

  Matrix codes, scales;  // a value is its code times its block's scale
};

void write_matrix(const Context& context, DenseTensor* out, const Matrix& matrix, DataType dtype) {
  write(context, out, {matrix.rows, matrix.columns}, dtype, matrix.numbers);
}

// ue8m0: every row has the biased exponents of its scales, four to a word.
Matrix exponents_of(const Matrix& scales, int64_t height) {
  Matrix words(scales.rows * height, (scales.columns + 3) / 4);
  for (int64_t row = 0; row < words.rows; ++row)
    for (int64_t block = 0; block < scales.columns; ++block)
      words.at(row, block / 4) += int64_t(std::ilogb(scales.at(row / height, block)) + 127) << block % 4 * 8;
  return words;
}

void blockwise(const Context& context, const DenseTensor& x, float epsilon, bool by_rows,
               bool with_transposed, bool transposes_scales, bool only_transposed, bool /*using_e5m2*/,
               bool by_powers_of_two, bool packs_scales, DenseTensor* out, DenseTensor* scale,
               DenseTensor* transposed_out, DenseTensor* transposed_scale) {
  not_simulated(last_length(x) % kBlock || ((with_transposed || !by_rows) && x.dims()[0] % kBlock) ||
                    (transposes_scales && x.dims()[0] % 4),
                "blocks that are not whole");
  auto quantise = [&](bool is_wanted, bool is_transposed, DenseTensor* codes, DenseTensor* scales) {
    if (!is_wanted) {
      write(context, codes, {0}, kCodes, {});
      return write(context, scales, {0}, DataType::FLOAT32, {});
    }
    int64_t height = by_rows ? 1 : kBlock;
    Quantised found(Matrix(x).transposed(is_transposed), height, epsilon, by_powers_of_two || packs_scales);
    write_matrix(context, codes, found.codes, kCodes);
    Matrix stored = packs_scales ? exponents_of(found.scales, height) : found.scales;
    write_matrix(context, scales, stored.transposed(transposes_scales),
                 packs_scales ? DataType::INT32 : DataType::FLOAT32);
  };
  quantise(!only_transposed, false, out, scale);
  quantise(with_transposed, true, transposed_out, transposed_scale);
}

void stack_transpose(const Context& context, const std::vector<const DenseTensor*>& matrices,
                     DenseTensor* out, DenseTensor* scale) {
  Matrix stacked(0, matrices.at(0)->dims()[0]);
  for (const DenseTensor* matrix : matrices) {
    append(stacked.numbers, Matrix(*matrix).transposed().numbers);
    stacked.rows += last_length(*matrix);
  }
  Quantised found(stacked, kBlock, 0, false);
  write_matrix(context, out, found.codes, kCodes);
  write_matrix(context, scale, found.scales, DataType::FLOAT32);
}

// A block is 128 tokens of one feature.
void split_by_expert(const Context& context, const Matrix& tokens, const phi::IntArray& counts,
                     bool by_powers_of_two, const std::vector<DenseTensor*>& outs,
                     const std::vector<DenseTensor*>& scales) {
  for (int64_t expert = 0, start = 0; expert < counts.size(); start += counts[expert++]) {
    Matrix run(tokens.numbers, start * tokens.columns, counts[expert], tokens.columns);
    Quantised found(run.transposed(), 1, 0, by_powers_of_two);
    write_matrix(context, outs.at(expert), found.codes, kCodes);
    write_matrix(context, scales.at(expert), found.scales.transposed(), DataType::FLOAT32);
  }
}

void transpose_split(const Context& context, const DenseTensor& x, const Optional& input_scales,
                     const phi::IntArray& counts, bool by_powers_of_two, std::vector<DenseTensor*> outs,
                     std::vector<DenseTensor*> scales) {
  Matrix tokens = decoded(x);
  if (x.dtype() == kCodes) {
    require(given(input_scales), "the scales of an input in float8");
    Matrix factors(*input_scales);
    for (int64_t row = 0; row < tokens.rows; ++row)
      for (int64_t column = 0; column < tokens.columns; ++column)
        tokens.at(row, column) =
            rounded(tokens.at(row, column) * factors.at(row, column / kBlock), DataType::BFLOAT16);
  }
  split_by_expert(context, tokens, counts, by_powers_of_two, outs, scales);
}

// Of [ranks, local experts, capacity, width], taken expert by expert.
void transpose_wlch_split(const Context& context, const DenseTensor& x, const phi::IntArray& counts,
                          bool by_powers_of_two, std::vector<DenseTensor*> outs,
                          std::vector<DenseTensor*> scales) {
  int64_t ranks = x.dims()[0], experts = x.dims()[1], capacity = x.dims()[2], width = x.dims()[3];
  Numbers stored = read(x), numbers;
  for (int64_t expert = 0; expert < experts; ++expert)
    for (int64_t rank = 0; rank < ranks; ++rank)
      append(numbers, Matrix(stored, (rank * experts + expert) * capacity * width, capacity, width).numbers);
  split_by_expert(context, {numbers, 0, leading_size(x), width}, counts, by_powers_of_two, outs, scales);
}

void gemm(const Context& context, const DenseTensor& x, const DenseTensor& y, const Optional& bias,
          bool transpose_x, bool transpose_y, float scale, const std::string& output_dtype,
          const std::string& activation, DenseTensor* out) {
  not_simulated(x.dims().size() != 2 || y.dims().size() != 2, "batches");
  Matrix product = decoded(x).transposed(transpose_x) * decoded(y).transposed(transpose_y);
  for (double& number : product.numbers) number *= scale;
  product.numbers = product.with_bias(bias, activation);
  write_matrix(context, out, product, output_dtype == "bfloat16" ? DataType::BFLOAT16 : DataType::FLOAT16);
}

Extension offer([](C_DeviceInterface&) {
  provide<&gemm>("fp8_fp8_half_gemm_fused", {kCodes});
  if (!kHasLargeModelOperators) return;
  provide<&blockwise>("fp8_quant_blockwise", kHalves);
  provide<&stack_transpose>("fused_stack_transpose_quant", {DataType::BFLOAT16});
  // With an input in float8, its scales select the kernel.
  provide<&transpose_split>("fused_transpose_split_quant", {DataType::BFLOAT16, DataType::FLOAT32});
  provide<&transpose_wlch_split>("fused_transpose_wlch_split_quant", {DataType::BFLOAT16});
});

}  // namespace sim::float8
