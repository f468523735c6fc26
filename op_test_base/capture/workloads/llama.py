"""One decoder layer of a Llama-style model of 1.1 billion parameters, with its head of 32,000 words.

It trains for a step on 128 words. Then it reads a prompt and decodes three words with a cache.
"""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

WORDS, WIDTH, HIDDEN, HEADS, KEY_HEADS, LENGTH = 32000, 2048, 5632, 32, 4, 128
HEAD = WIDTH // HEADS


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias_attr=False)


class RmsNorm(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.weight = self.create_parameter([WIDTH], default_initializer=nn.initializer.Constant(1))

    def forward(self, x: Tensor) -> Tensor:
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight


def rotated(x: Tensor, start: int) -> Tensor:
    rates = 10000 ** (paddle.arange(0, HEAD, 2, dtype="float32") / -HEAD)
    angles = paddle.arange(start, start + x.shape[2], dtype="float32").unsqueeze(1) * rates
    angles = paddle.concat([angles, angles], axis=-1)
    return x * angles.cos() + paddle.concat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * angles.sin()


class Attention(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.output = linear(WIDTH, WIDTH), linear(WIDTH, WIDTH)
        self.key, self.value = linear(WIDTH, KEY_HEADS * HEAD), linear(WIDTH, KEY_HEADS * HEAD)

    def forward(self, x: Tensor, cache: list[Tensor]) -> Tensor:
        start, length = cache[0].shape[2] if cache else 0, x.shape[1]
        query, key, value = (
            layer(x).reshape([0, 0, -1, HEAD]).transpose([0, 2, 1, 3])
            for layer in (self.query, self.key, self.value)
        )
        fresh = [rotated(key, start), value]
        cache[:] = [paddle.concat(pair, axis=2) for pair in zip(cache, fresh)] or fresh
        key, value = (paddle.repeat_interleave(each, HEADS // KEY_HEADS, axis=1) for each in cache)
        scores = paddle.matmul(rotated(query, start), key, transpose_y=True) * HEAD**-0.5
        mask = paddle.triu(paddle.full([length, start + length], -1e9), start + 1)
        mixed = paddle.matmul(functional.softmax(scores + mask), value)
        return self.output(mixed.transpose([0, 2, 1, 3]).reshape([0, 0, WIDTH]))


class Llama(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), linear(WIDTH, WORDS)
        self.attention, self.norms = Attention(), nn.LayerList(RmsNorm() for _ in range(3))
        self.gate, self.up, self.down = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)

    def forward(self, words: Tensor, cache: list[Tensor]) -> Tensor:
        x = self.embedding(words)
        x = x + self.attention(self.norms[0](x), cache)
        normed = self.norms[1](x)
        x = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return self.head(self.norms[2](x))


model = Llama()
optimizer = paddle.optimizer.AdamW(1e-4, beta2=0.95, parameters=model.parameters(), weight_decay=0.1)
text = paddle.randint(0, WORDS, [1, LENGTH + 1])

loss = functional.cross_entropy(model(text[:, :-1], []), text[:, 1:])
loss.backward()
optimizer.step()
optimizer.clear_grad()

model.eval()
cache: list[Tensor] = []
words = text[:, :37]
with paddle.no_grad():
    for _ in range(4):
        words = model(words, cache)[:, -1].argmax(-1, keepdim=True)
