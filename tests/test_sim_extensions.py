"""The simulated NPU serves a vendor's custom operator, and fusion passes that bring it into a model."""

import subprocess
from pathlib import Path

import pytest
from test_sim_imitation import run

from op_test_base.sim import build

import paddle

SOURCE = """
#include "paddle/extension.h"

using paddle::Tensor;
using Tensors = std::vector<Tensor>;

// The simulator's cards are host memory, so a plain loop can stand for a device's kernel.
Tensors add_relu(const Tensor& x, const Tensor& y) {
  auto out = paddle::empty_like(x);
  for (int64_t i = 0; i < x.numel(); ++i)
    out.data<float>()[i] = std::max(x.data<float>()[i] + y.data<float>()[i], 0.f);
  return {out};
}

Tensors add_relu_grad(const Tensor&, const Tensor&, const Tensor& out, const Tensor& upstream) {
  Tensors gradients{paddle::empty_like(out), paddle::empty_like(out)};
  for (auto& gradient : gradients)
    for (int64_t i = 0; i < out.numel(); ++i)
      gradient.data<float>()[i] = out.data<float>()[i] > 0 ? upstream.data<float>()[i] : 0;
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
    auto info = rewriter.ir_context()->GetRegisteredOpInfo("custom_op.add_relu");
    auto* fused = rewriter.Build(add->operands_source(), relu->attributes(), {relu->result(0).type()}, info);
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
"""

LOAD = """
import os
paddle.utils.cpp_extension.load_op_meta_info_and_register_op(os.path.abspath("libadd_relu.so"))
FEED = {"x": np.array([[1, -3]], "float32"), "y": np.ones((1, 2), "float32")}

def save(name):
    paddle.enable_static()
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        x = paddle.static.data("x", [1, 2])
        y = paddle.create_parameter([1, 2], "float32", default_initializer=paddle.nn.initializer.Constant(1))
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(paddle.static.default_startup_program())
        paddle.static.save_inference_model(name, [x], [paddle.nn.functional.relu(x + y)], executor)

def configure(model):
    config = paddle.inference.Config(model, model.split(".")[0] + ".pdiparams")
    config.enable_custom_device("npu", 0)
    return config

def predict(config):
    predictor = paddle.inference.create_predictor(config)
    predictor.get_input_handle("x").copy_from_cpu(FEED["x"])
    with control.trace() as calls:
        predictor.run()
    out = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
    show(out.tolist(), [call.kernel for call in calls if call.kernel in ("add", "relu")])
"""
UNFUSED_THEN_FUSED = [[[[2, 0]], ["add", "relu"]], [[[2, 0]], []]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("extension"), Path(paddle.__file__).parent
    (folder / "add_relu.cc").write_text(SOURCE)
    options = [*build.FLAGS, "-O0", "-shared", "-DPADDLE_NO_PYTHON", f"-I{root}/include"]
    options += [f"-I{root}/include/third_party", f"-Wl,-rpath,{root}/base:{root}/libs"]
    libraries = [root / "base/libpaddle.so", *root.glob("libs/libphi*.so"), root / "libs/libcommon.so"]
    command = [*build.compiler(), *options, "add_relu.cc", *libraries, "-o", "libadd_relu.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder


def test_a_custom_operator_and_its_gradient_run_in_dygraph_and_in_a_program(folder):
    code = """
def with_gradient(x, y, differentiate):
    x.stop_gradient = y.stop_gradient = False
    (out,) = paddle._C_ops._run_custom_op("add_relu", x, y)
    return [out, *differentiate(out, x)]

results = with_gradient(*map(paddle.to_tensor, FEED.values()), paddle.grad)
show(*(result.tolist() for result in results), str(results[0].place))
paddle.enable_static()
fetched = with_gradient(*(paddle.static.data(name, [1, 2]) for name in FEED), paddle.static.gradients)
executor = paddle.static.Executor(paddle.CustomPlace("npu", 0))
show(*(result.tolist() for result in executor.run(feed=FEED, fetch_list=fetched)))
"""
    done = run(LOAD + code, folder)
    assert done.shown == [[[[2, 0]], [[1, 0]], "Place(npu:0)"], [[[2, 0]], [[1, 0]]]], done.stderr


def test_a_pass_written_in_python_fuses_a_legacy_program(folder):
    code = """
from paddle.incubate.passes.ir import PassDesc, RegisterPass

with paddle.pir_utils.OldIrGuard():
    @RegisterPass
    def fuse_add_relu():
        def pattern(x, y):
            return PassDesc.OP.relu(X=PassDesc.OP.elementwise_add(X=x, Y=y))
        return pattern, lambda x, y: PassDesc.OP.add_relu(X=x, Y=y)

    save("legacy")
    for passes in ([], ["fuse_add_relu"]):
        config = configure("legacy.pdmodel")
        config.enable_new_ir(False)
        config.pass_builder().set_passes(passes)
        predict(config)
"""
    done = run(LOAD + code, folder)
    assert done.shown == UNFUSED_THEN_FUSED, done.stderr


def test_a_pass_written_in_cpp_fuses_a_pir_program(folder):
    code = """
save("pir")
for passes in ([], ["add_relu_pass"]):
    config = configure("pir.json")
    config.enable_custom_passes(passes, True)
    predict(config)
"""
    done = run(LOAD + code, folder)
    assert done.shown == UNFUSED_THEN_FUSED, done.stderr
