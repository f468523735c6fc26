"""A training step of the BERT-base encoder on two padded sentences of 128 words, as a classifier."""

import paddle
from paddle import Tensor, nn

WORDS, WIDTH, LENGTH = 30522, 768, 128


class Bert(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH, padding_idx=0), nn.Embedding(512, WIDTH)
        self.segments = nn.Embedding(2, WIDTH)
        self.norm, self.dropout = nn.LayerNorm(WIDTH, 1e-12), nn.Dropout(0.1)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(WIDTH, 12, 3072, 0.1, "gelu", 0.1, 0), 12
        )
        self.pooler, self.classifier = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, words: Tensor) -> Tensor:
        positions = paddle.cumsum(paddle.ones_like(words), axis=1) - 1
        states = self.words(words) + self.positions(positions) + self.segments(paddle.zeros_like(words))
        mask = (words == 0).astype("float32").unsqueeze([1, 2]) * -1e4
        states = self.encoder(self.dropout(self.norm(states)), mask)
        return self.classifier(paddle.tanh(self.pooler(states[:, 0])))


model = Bert()
optimizer = paddle.optimizer.AdamW(
    2e-5, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0)
)
words, labels = paddle.randint(1, WORDS, [2, LENGTH]), paddle.to_tensor([0, 1])
words[1, 90:] = 0

loss = nn.functional.cross_entropy(model(words), labels)
loss.backward()
optimizer.step()
optimizer.clear_grad()
