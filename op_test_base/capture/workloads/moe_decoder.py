"""One decoder layer with a mixture of eight experts, of which each word takes two, on fused operators.

It trains for a step on three documents that are packed into 128 words, and attends in bfloat16.
"""

import itertools

import paddle
from paddle import Tensor, nn
from paddle.incubate.nn import functional as fused
from paddle.nn import functional

WORDS, WIDTH, HIDDEN, HEADS, KEY_HEADS, EXPERTS, CHOICES = 4096, 256, 384, 4, 2, 8, 2
DOCUMENTS = (57, 30, 41)
HEAD, LENGTH = WIDTH // HEADS, sum(DOCUMENTS)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias_attr=False)


class RmsNorm(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.weight = self.create_parameter([WIDTH], default_initializer=nn.initializer.Constant(1))

    def forward(self, x: Tensor) -> Tensor:
        return fused.fused_rms_norm_ext(x, self.weight, 1e-5)[0]


class Attention(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.output = linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD), linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, starts: Tensor) -> Tensor:
        qkv, longest = self.qkv(x).reshape([LENGTH, -1, KEY_HEADS, HEAD]).astype("bfloat16"), max(DOCUMENTS)
        mixed, _ = functional.flash_attn_varlen_qkvpacked(
            qkv, starts, starts, longest, longest, HEAD**-0.5, causal=True, varlen_padded=False
        )
        return self.output(mixed.astype("float32").reshape([LENGTH, WIDTH]))


class Experts(nn.Layer):
    """Each has room for every word, so that none is dropped."""

    def __init__(self) -> None:
        super().__init__()
        start = nn.initializer.Normal(std=WIDTH**-0.5)
        self.gate = linear(WIDTH, EXPERTS)
        self.up = self.create_parameter([EXPERTS, WIDTH, 2 * HIDDEN], default_initializer=start)
        self.down = self.create_parameter([EXPERTS, HIDDEN, WIDTH], default_initializer=start)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        gates = functional.softmax(self.gate(x))
        # The form for several ranks: on a device named npu, Paddle composes the other of plain operators.
        rows, weights, places, _, ids = fused.moe_gate_dispatch_permute(x, gates, None, CHOICES, LENGTH, 1)
        hidden = functional.swiglu(paddle.bmm(rows.reshape([EXPERTS, LENGTH, WIDTH]), self.up))
        rows = paddle.bmm(hidden, self.down).reshape([-1, WIDTH])
        mixed = fused.moe_combine(rows, weights, places.T.contiguous())
        counts = functional.one_hot(ids, EXPERTS).sum(1).astype("int64")
        return mixed, fused.cal_aux_loss(gates, counts, None, None, EXPERTS, False, CHOICES, 1e-6)[0]


class Decoder(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), linear(WIDTH, WORDS)
        self.attention, self.experts = Attention(), Experts()
        self.norms = nn.LayerList(RmsNorm() for _ in range(3))

    def forward(self, words: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        x = self.embedding(words)
        x = x + self.attention(self.norms[0](x), starts)
        mixed, imbalance = self.experts(self.norms[1](x))
        return self.head(self.norms[2](x + mixed)), imbalance


model = Decoder()
optimizer = paddle.optimizer.AdamW(1e-4, beta2=0.95, parameters=model.parameters(), weight_decay=0.1)
text = paddle.randint(0, WORDS, [LENGTH + 1])
starts = paddle.to_tensor([0, *itertools.accumulate(DOCUMENTS)], "int32")

logits, imbalance = model(text[:-1], starts)
loss = functional.cross_entropy(logits, text[1:]) + 0.01 * imbalance
loss.backward()
optimizer.step()
optimizer.clear_grad()
