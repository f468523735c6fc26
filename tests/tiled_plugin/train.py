"""Two steps of a small network, for `npu-qualify model`. Its update is made of the plugin's own kernels."""

import numpy as np

import paddle

rng = np.random.default_rng(0)
x, target, *weights = (
    paddle.to_tensor(rng.normal(0, 0.3, shape).astype("float32"))
    for shape in [(9, 40), (9, 5), (40, 37), (37, 5)]
)
for _ in range(2):
    for weight in weights:
        weight.stop_gradient = False
    hidden = paddle.tanh(paddle.matmul(x, weights[0]))
    likely = paddle.nn.functional.softmax(paddle.matmul(hidden, weights[1]))
    paddle.mean(paddle.square(paddle.add(likely, target))).backward()
    with paddle.no_grad():
        weights = [paddle.subtract(weight, paddle.scale(weight.grad, 0.1)) for weight in weights]
