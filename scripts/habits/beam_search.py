"""Decoding by beam search and then by sampling, with no gradients."""

import paddle
from paddle import nn

words, cell, head = nn.Embedding(30, 12), nn.GRUCell(12, 12), nn.Linear(12, 30)
with paddle.no_grad():
    tokens, state, scores = paddle.arange(3).unsqueeze(1), paddle.zeros([3, 12]), paddle.zeros([3, 1])
    for _ in range(4):
        output, state = cell(words(tokens[:, -1]), state)
        totals = scores + nn.functional.log_softmax(head(output) * 5)
        best, places = totals.flatten().topk(3)
        beams, scores = places // 30, best.unsqueeze(1)
        tokens = paddle.concat([paddle.gather(tokens, beams), (places % 30).unsqueeze(1)], axis=1)
        state = paddle.index_select(state, beams)
    chances = nn.functional.softmax(head(state))
    chances = paddle.where(chances > chances.mean(), chances, paddle.zeros_like(chances))
    print(tokens.tolist(), paddle.multinomial(chances, 2).tolist())
