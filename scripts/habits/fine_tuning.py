"""A saved backbone is loaded and trained on, under a head that runs through `to_static`."""

import paddle
from paddle import nn

backbone = nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.Hardswish(), nn.Linear(12, 8))
paddle.jit.save(backbone, "pretrained/backbone", [paddle.static.InputSpec([None, 6])])
loaded = paddle.jit.load("pretrained/backbone")
loaded.train()
head = paddle.jit.to_static(nn.Sequential(nn.ELU(), nn.Linear(8, 2)), full_graph=True)
optimizer = paddle.optimizer.Adamax(0.01, parameters=[*loaded.parameters(), *head.parameters()])
for _ in range(3):
    loss = nn.functional.mse_loss(head(loaded(paddle.randn([5, 6]))), paddle.ones([5, 2]))
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    print(float(loss))
paddle.save(loaded.state_dict(), "tuned.pdparams")
