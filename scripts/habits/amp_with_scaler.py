"""Mixed precision with master weights, a loss scaler and clipping by the global norm."""

import paddle
from paddle import nn

net = nn.Sequential(nn.Linear(12, 24), nn.LayerNorm(24), nn.GELU(), nn.Linear(24, 5))
optimizer = paddle.optimizer.AdamW(0.01, parameters=net.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5))
net, optimizer = paddle.amp.decorate(net, optimizer, level="O2")
scaler = paddle.amp.GradScaler(init_loss_scaling=64.0)
for _ in range(3):
    with paddle.amp.auto_cast(level="O2"):
        loss = nn.functional.cross_entropy(net(paddle.randn([16, 12])), paddle.randint(0, 5, [16]))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
