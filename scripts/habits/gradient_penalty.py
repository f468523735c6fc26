"""A generator and a critic with two optimizers. The critic's loss holds the norm of its own gradient."""

import paddle
from paddle import nn

generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 32))
features = nn.Sequential(nn.Conv2D(2, 3, 3, padding=1), nn.LeakyReLU(0.2))
score = nn.Sequential(nn.Linear(48, 1), nn.Tanh())


def critic(images: paddle.Tensor) -> paddle.Tensor:
    return score(features(images).reshape([-1, 48]))


optimizers = [
    paddle.optimizer.Adam(0.01, parameters=each)
    for each in ([*features.parameters(), *score.parameters()], generator.parameters())
]
for _ in range(2):
    real, fake = paddle.randn([5, 2, 4, 4]), generator(paddle.randn([5, 4])).reshape([5, 2, 4, 4])
    share = paddle.rand([5, 1, 1, 1])
    between = share * real + (1 - share) * fake.detach()
    between.stop_gradient = False
    (slope,) = paddle.grad(critic(between), between, create_graph=True)
    penalty = (slope.flatten(1).square().sum(1).sqrt() - 1).square().mean()
    (critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty).backward()
    optimizers[0].step()
    (-critic(fake).mean()).backward()
    optimizers[1].step()
    for each in optimizers:
        each.clear_grad()
