"""A `PyLayer` with an output that nothing uses, hooks that change gradients, and work in place."""

from typing import Any

import paddle
from paddle import nn


class Quantise(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, x: paddle.Tensor, scale: paddle.Tensor) -> Any:
        context.save_for_backward(x)
        return paddle.round(x * 4) / 4 * scale, x.abs()

    @staticmethod
    def backward(context: Any, upstream: paddle.Tensor, unused: paddle.Tensor) -> Any:
        (x,) = context.saved_tensor()
        return upstream * (x.abs() < 1).astype("float32") + unused, (upstream * x).sum(0)


first, second, scale = nn.Linear(6, 10), nn.Linear(10, 2), paddle.create_parameter([10], "float32")
first.weight.register_hook(lambda gradient: gradient.clip(-0.1, 0.1))
optimizer = paddle.optimizer.RMSProp(0.01, parameters=[*first.parameters(), *second.parameters(), scale])
for _ in range(3):
    hidden = first(paddle.randn([7, 6]))
    hidden.register_hook(lambda gradient: gradient * 0.5)
    mixed = Quantise.apply(hidden, scale)[0] + nn.functional.sigmoid(hidden)
    mixed[:, 0] = hidden[:, 1]
    mixed.add_(hidden)
    second(mixed).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
