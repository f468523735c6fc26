"""The feature pyramid and head of a one-stage detector for 80 classes, on an image of 416 x 416.

It trains for a step with a focal loss and a loss on the boxes. Then it picks the best boxes.
"""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

CLASSES, WIDTH, SIDE = 80, 256, 416
LEVELS = {8: 512, 16: 1024, 32: 2048}  # the stride of each level of the backbone, and its channels


def tower(outputs: int) -> nn.Sequential:
    layers = [(nn.Conv2D(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(32, WIDTH), nn.ReLU()) for _ in range(2)]
    return nn.Sequential(*sum(layers, ()), nn.Conv2D(WIDTH, outputs, 3, padding=1))


class Head(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.laterals = nn.LayerList(nn.Conv2D(channels, WIDTH, 1) for channels in LEVELS.values())
        self.classes, self.sides = tower(CLASSES), tower(4)

    def forward(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        levels = [lateral(feature) for lateral, feature in zip(self.laterals, features)]
        for level in (1, 0):
            levels[level] = levels[level] + functional.interpolate(levels[level + 1], scale_factor=2)
        logits, boxes = [], []
        for stride, level in zip(LEVELS, levels):
            steps = (paddle.arange(SIDE // stride, dtype="float32") + 0.5) * stride
            centres = paddle.stack(paddle.meshgrid(steps, steps), axis=-1).reshape([-1, 2])
            before, after = (self.sides(level).flatten(2)[0].t().exp() * stride).split(2, axis=1)
            boxes.append(paddle.concat([centres - before, centres + after], axis=1))
            logits.append(self.classes(level).flatten(2)[0].t())
        return paddle.concat(logits), paddle.concat(boxes)


def overlap(first: Tensor, second: Tensor) -> Tensor:
    sides = paddle.minimum(first[:, 2:], second[:, 2:]) - paddle.maximum(first[:, :2], second[:, :2])
    shared = sides.clip(min=0).prod(1)
    return shared / ((first[:, 2:] - first[:, :2]).prod(1) + (second[:, 2:] - second[:, :2]).prod(1) - shared)


model = Head()
optimizer = paddle.optimizer.Momentum(1e-3, 0.9, model.parameters())
features = [paddle.rand([1, channels, SIDE // stride, SIDE // stride]) for stride, channels in LEVELS.items()]

logits, boxes = model(features)
labels = paddle.randint(0, 20 * CLASSES, [len(logits)]).clip(max=CLASSES)  # most places are background
found = paddle.nonzero(labels < CLASSES).flatten()
chosen = paddle.gather(boxes, found)
loss = functional.sigmoid_focal_loss(logits, functional.one_hot(labels, CLASSES + 1)[:, :CLASSES]) / len(
    found
)
loss = loss + (1 - overlap(chosen, chosen.detach() + paddle.randn(chosen.shape))).mean()
loss.backward()
optimizer.step()
optimizer.clear_grad()

with paddle.no_grad():
    scores, best = functional.sigmoid(logits).max(1).topk(300)
    kept = paddle.vision.ops.nms(paddle.gather(boxes, best), 0.6)
