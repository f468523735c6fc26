"""Transformer layers with dropout under `recompute`, in both of its forms."""

import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute


class Encoder(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(20, 8)
        self.first, self.second = (nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1) for _ in range(2))

    def forward(self, ids: paddle.Tensor) -> paddle.Tensor:
        x = recompute(self.first, self.words(ids))
        x = recompute(self.second, x, use_reentrant=False)
        return paddle.matmul(x, self.words.weight, transpose_y=True)


net = Encoder()
optimizer = paddle.optimizer.Adam(0.01, parameters=net.parameters())
for _ in range(2):
    ids = paddle.randint(0, 20, [3, 6])
    nn.functional.cross_entropy(net(ids), ids).backward()
    optimizer.step()
    optimizer.clear_grad()
