"""A recommender whose tables have sparse gradients."""

import paddle
from paddle import nn

users, items, head = nn.Embedding(50, 6, sparse=True), nn.Embedding(40, 6, sparse=True), nn.Linear(6, 1)
optimizers = [
    paddle.optimizer.Adam(0.05, parameters=users.parameters(), lazy_mode=True),
    paddle.optimizer.SGD(0.1, parameters=[*items.parameters(), *head.parameters()]),
]
for _ in range(3):
    pairs = users(paddle.randint(0, 50, [16])) * items(paddle.randint(0, 40, [16, 3])).mean(1)
    clicks = paddle.bernoulli(paddle.full([16, 1], 0.3))
    nn.functional.binary_cross_entropy_with_logits(head(pairs), clicks).backward()
    for each in optimizers:
        each.step()
        each.clear_grad()
