"""Gradients that add up over three small batches, a shared layer, and an average of the weights."""

import numpy as np

import paddle
from paddle import nn

shared, head = nn.Linear(8, 8), nn.Linear(12, 1)
parameters = [*shared.parameters(), *head.parameters()]
optimizer = paddle.optimizer.Adagrad(0.05, parameters=parameters, grad_clip=nn.ClipGradByNorm(1.0))
averages = [each.detach().clone() for each in parameters]
for batch in range(6):
    x = paddle.to_tensor(np.random.normal(size=(5, 8)).astype("float32"))
    left, _ = paddle.split(nn.functional.silu(shared(x)), 2, axis=1)
    joined = paddle.concat([left, shared(x).tanh()], axis=1)
    (nn.functional.smooth_l1_loss(head(joined), x[:, :1]) / 3).backward()
    if batch % 3 == 2:
        optimizer.step()
        optimizer.clear_grad()
        with paddle.no_grad():
            averages = [paddle.lerp(old, new, 0.1) for old, new in zip(averages, parameters)]
