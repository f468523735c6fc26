// The products of experts, and the gradients that large models call by hand.
#include "attention.h"
#include "matrix.h"

namespace sim::moe_training {

// The rows of lhs come in runs, one for each expert. Transposed, they meet the same rows of rhs.
void batched_gemm(const Context& context, const DenseTensor& lhs, const DenseTensor& rhs,
                  const std::vector<int64_t>& counts, bool trans_lhs, bool trans_rhs, DenseTensor* out) {
  Numbers left = read(lhs), right = read(rhs), results;
  int64_t width = last_length(lhs), columns = last_length(rhs), start = 0, experts = counts.size();
  int64_t rows = rhs.dims()[rhs.dims().size() - 2];
  for (int64_t expert = 0; expert < experts; start += counts[expert++]) {
    Matrix run(left, start * width, counts[expert], width);
    Matrix other = trans_lhs ? Matrix(right, start * columns, counts[expert], columns)
                             : Matrix(right, expert * rows * columns, rows, columns);
    append(results, (run.transposed(trans_lhs) * other.transposed(trans_rhs)).numbers);
  }
  auto dims = trans_lhs ? phi::DDim{experts, width, columns} : phi::DDim{start, trans_rhs ? rows : columns};
  write(context, out, dims, lhs.dtype(), results);
}

void embedding_grad_add_to(const Context& context, const DenseTensor& ids, const DenseTensor& total,
                           const DenseTensor& out_grad, DenseTensor* out) {
  require(out_grad.dtype() == DataType::BFLOAT16, "an upstream gradient in bfloat16");
  Matrix sums(total);
  Numbers rows = read(ids), upstream = read(out_grad);
  for (size_t i = 0; i < rows.size() && sums.columns; ++i) {
    require(0 <= rows[i] && rows[i] < sums.rows, "ids that lie inside the table");
    add_scaled(&sums.at(rows[i], 0), 1, &upstream.at(i * sums.columns), sums.columns);
  }
  write_like(context, out, total, sums.numbers);
}

// Of probability * silu(gate) * value, which it also returns.
void swiglu_weighted_bwd(const Context& context, const DenseTensor& x, const DenseTensor& out_grad,
                         const DenseTensor& probabilities, DenseTensor* x_grad,
                         DenseTensor* probabilities_grad, DenseTensor* out) {
  Matrix halves(x), upstream(out_grad), of_x = halves, results = upstream;
  Numbers shares = read(probabilities), of_shares(shares.size());
  for (int64_t row = 0; row < upstream.rows; ++row)
    for (int64_t i = 0; i < upstream.columns; ++i) {
      double gate = halves.at(row, i), value = halves.at(row, upstream.columns + i);
      double opening = activate("sigmoid", gate), scaled = upstream.at(row, i) * shares.at(row);
      of_x.at(row, i) = scaled * value * opening * (1 + gate * (1 - opening));
      of_x.at(row, upstream.columns + i) = scaled * gate * opening;
      of_shares[row] += upstream.at(row, i) * gate * opening * value;
      results.at(row, i) = shares[row] * gate * opening * value;
    }
  write_like(context, x_grad, x, of_x.numbers);
  write_like(context, probabilities_grad, probabilities, of_shares);
  write_like(context, out, out_grad, results.numbers);
}

void cross_entropy_bwd(const Context& context, const DenseTensor& label, const DenseTensor& softmax,
                       const DenseTensor& loss_grad, DenseTensor* logits_grad) {
  constexpr int kIgnored = -100;
  Matrix of_logits(softmax);
  Numbers labels = read(label), upstream = read(loss_grad);
  for (int64_t row = 0; row < of_logits.rows; ++row)
    for (int64_t i = 0; i < of_logits.columns; ++i) {
      double& share = of_logits.at(row, i);
      share = labels.at(row) == kIgnored ? 0 : (share - (labels[row] == i)) * upstream.at(row);
    }
  write(context, logits_grad, softmax.dims(), DataType::BFLOAT16, of_logits.numbers);
}

Extension offer([](C_DeviceInterface&) {
  if (!kHasLargeModelOperators) return;
  provide<&batched_gemm>("batched_gemm", {DataType::BFLOAT16, DataType::FLOAT32});
  provide<&embedding_grad_add_to>("embedding_grad_add_to", kUpToFloat32);
  provide<&swiglu_weighted_bwd>("fused_swiglu_weighted_bwd", {DataType::BFLOAT16});
  provide<&cross_entropy_bwd>("cross_entropy_with_softmax_bwd_w_downcast", {DataType::FLOAT32});
});

}  // namespace sim::moe_training
