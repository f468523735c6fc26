"""A training step of a diffusion U-Net block: 640 channels on 32 x 32, with a prompt of 77 words."""

import math

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

WIDTH, SIDE, TIME, PROMPT, HEADS = 640, 32, 1280, 768, 8


class Residual(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, WIDTH), nn.Silu(), nn.Conv2D(WIDTH, WIDTH, 3, padding=1))
            for _ in range(2)
        )
        self.time = nn.Linear(TIME, WIDTH)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return x + self.second(self.first(x) + self.time(functional.silu(time))[:, :, None, None])


class Transformer(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.LayerList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.attention = nn.MultiHeadAttention(WIDTH, HEADS)
        self.cross_attention = nn.MultiHeadAttention(WIDTH, HEADS, kdim=PROMPT, vdim=PROMPT)
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, image: Tensor, prompt: Tensor) -> Tensor:
        x = image.flatten(2).transpose([0, 2, 1])
        x = x + self.attention(self.norms[0](x))
        x = x + self.cross_attention(self.norms[1](x), prompt, prompt)
        value, gate = self.up(self.norms[2](x)).chunk(2, axis=-1)
        x = x + self.down(value * functional.gelu(gate))
        return x.transpose([0, 2, 1]).reshape(image.shape)


class Block(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.residual, self.transformer = Residual(), Transformer()
        self.down, self.merge = (
            nn.Conv2D(WIDTH, WIDTH, 3, stride=2, padding=1),
            nn.Conv2D(2 * WIDTH, WIDTH, 1),
        )

    def forward(self, x: Tensor, step: Tensor, prompt: Tensor) -> Tensor:
        rates = paddle.exp(paddle.arange(TIME // 2, dtype="float32") * (-2 * math.log(10000) / TIME))
        angles = step.astype("float32").unsqueeze(1) * rates
        x = self.transformer(self.residual(x, paddle.concat([angles.cos(), angles.sin()], axis=1)), prompt)
        return self.merge(paddle.concat([x, functional.interpolate(self.down(x), scale_factor=2)], axis=1))


model = Block()
optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
latent, noise = paddle.randn([1, WIDTH, SIDE, SIDE]), paddle.randn([1, WIDTH, SIDE, SIDE])

predicted = model(0.8 * latent + 0.6 * noise, paddle.randint(0, 1000, [1]), paddle.randn([1, 77, PROMPT]))
loss = functional.mse_loss(predicted, noise)
loss.backward()
optimizer.step()
optimizer.clear_grad()
