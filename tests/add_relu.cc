// A custom operator with a gradient, and a pass that brings it in. SPOIL names the part that goes wrong.
#include "paddle/extension.h"

using paddle::Tensor;
using Tensors = std::vector<Tensor>;

bool is_spoilt(const std::string& part) { return std::getenv("SPOIL") && part == std::getenv("SPOIL"); }

// The simulator's cards are host memory, so a plain loop can stand for a device's kernel.
Tensors add_relu(const Tensor& x, const Tensor& y) {
  if (x.is_cpu()) std::abort();  // as a device's code would
  if (is_spoilt("crash") && x.shape().size() == 1) std::abort();
  auto out = paddle::empty_like(x);
  for (int64_t i = 0; i < x.numel() - is_spoilt("forward"); ++i)
    out.data<float>()[i] = std::max(x.data<float>()[i] + y.data<float>()[i], 0.f);
  return {out};
}

Tensors add_relu_grad(const Tensor&, const Tensor&, const Tensor& out, const Tensor& upstream) {
  Tensors gradients{paddle::empty_like(out), paddle::empty_like(out)};
  for (auto& gradient : gradients)
    for (int64_t i = 0; i < out.numel(); ++i)
      gradient.data<float>()[i] = out.data<float>()[i] > 0 || is_spoilt("backward") ? upstream.data<float>()[i] : 0;
  return gradients;
}

std::vector<std::vector<int64_t>> shape(std::vector<int64_t> x, std::vector<int64_t>) { return {x}; }
std::vector<paddle::DataType> dtype(const paddle::DataType& x, const paddle::DataType&) { return {x}; }

PD_BUILD_OP(add_relu).Inputs({"X", "Y"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(add_relu))
    .SetInferShapeFn(PD_INFER_SHAPE(shape)).SetInferDtypeFn(PD_INFER_DTYPE(dtype));
PD_BUILD_GRAD_OP(add_relu).Inputs({"X", "Y", "Out", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), paddle::Grad("Y")}).SetKernelFn(PD_KERNEL(add_relu_grad));

// A declarative (DRR) pattern can make only Paddle's own operators, so this one builds its result by hand.
struct AddRelu : pir::RewritePattern {
  explicit AddRelu(pir::IrContext* context) : pir::RewritePattern("pd_op.relu", 1, context) {}

  bool MatchAndRewrite(pir::Operation* relu, pir::PatternRewriter& rewriter) const override {
    pir::Operation* add = relu->operand_source(0).defining_op();
    if (!add || add->name() != "pd_op.add" || !add->result(0).HasOneUse()) return false;
    if (is_spoilt("pattern")) return false;
    std::vector<pir::Value> operands = add->operands_source();
    if (is_spoilt("rewrite")) operands[1] = operands[0];
    auto info = rewriter.ir_context()->GetRegisteredOpInfo("custom_op.add_relu");
    auto* fused = rewriter.Build(operands, relu->attributes(), {relu->result(0).type()}, info);
    rewriter.ReplaceOp(relu, {fused->result(0)});
    rewriter.EraseOp(add);
    return true;
  }
};

struct AddReluPass : pir::PatternRewritePass {
  AddReluPass() : pir::PatternRewritePass("add_relu_pass", 2) {}

  pir::RewritePatternSet InitializePatterns(pir::IrContext* context) override {
    pir::RewritePatternSet patterns(context);
    patterns.Add<AddRelu>(context);
    return patterns;
  }
};

REGISTER_IR_PASS(add_relu_pass, AddReluPass);
