"""`Model.fit` on a DataLoader whose transform calls Paddle, with a metric, a scheduler and checkpoints."""

import numpy as np

import paddle
from paddle import nn


class Images(paddle.io.Dataset):
    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> tuple[paddle.Tensor, np.ndarray]:
        image = paddle.to_tensor(np.random.default_rng(index).normal(size=(1, 8, 8)).astype("float32"))
        return paddle.flip(image, [2]).clip(-2, 2) + 0.1 * paddle.rand([1, 8, 8]), np.array([index % 3])


net = nn.Sequential(
    nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten(), nn.Linear(36, 3)
)
model = paddle.Model(net)
rate = paddle.optimizer.lr.StepDecay(0.05, 2)
optimizer = paddle.optimizer.Momentum(rate, parameters=net.parameters(), weight_decay=1e-3)
model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
model.fit(Images(), Images(), batch_size=4, epochs=2, save_dir="checkpoints", verbose=1)
model.load("checkpoints/final")
