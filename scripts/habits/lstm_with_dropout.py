"""Two layers of LSTM with dropout between them, an orthogonal head, and a state that is carried on."""

import paddle
from paddle import nn

words, lstm = nn.Embedding(15, 6), nn.LSTM(6, 8, num_layers=2, dropout=0.3)
head = nn.Linear(8, 15, weight_attr=nn.initializer.Orthogonal())
optimizer = paddle.optimizer.SGD(
    0.5, parameters=[*words.parameters(), *lstm.parameters(), *head.parameters()]
)
state = None
for _ in range(3):
    text = paddle.randint(0, 15, [4, 7])
    output, state = lstm(words(text[:, :-1]), state)
    state = [each.detach() for each in state]
    nn.functional.cross_entropy(head(output), text[:, 1:]).backward()
    optimizer.step()
    optimizer.clear_grad()
