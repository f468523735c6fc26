"""Three small models. Their activations are smooth: at a kink, rounding would decide the gradient."""

from op_test_base import OpTest  # noqa: F401  (it has to be loaded before Paddle)

import paddle
from paddle import nn

BATCH, CLASSES = 6, 5


class Chain(nn.Layer):
    """Layers in a row. It returns the output of each, so that a fault can be traced to one of them."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.LayerList(layers)

    def forward(self, x):
        outputs = [x]
        for layer in self.layers:
            outputs.append(layer(outputs if isinstance(layer, Residual) else outputs[-1]))
        return outputs[1:]


class Residual(nn.Layer):
    def __init__(self, skipped):
        super().__init__()
        self.skipped = skipped

    def forward(self, outputs):
        # Without the copy, to_static adds in place and overwrites an output that it has to return.
        return outputs[-1].clone() + outputs[-1 - self.skipped]


class Lstm(nn.Layer):
    def __init__(self, inputs, width):
        super().__init__()
        self.lstm = nn.LSTM(inputs, width)

    def forward(self, x):
        return self.lstm(x)[0]


class Attention(nn.Layer):
    """Of queries, keys and values that lie side by side in the last axis."""

    def __init__(self, heads, width):
        super().__init__()
        self.heads, self.width = heads, width

    def forward(self, x):
        heads = x.reshape([0, 0, 3, self.heads, self.width]).transpose([2, 0, 3, 1, 4])
        query, key, value = paddle.unbind(heads)
        weights = nn.functional.softmax(paddle.matmul(query, key, transpose_y=True) * 0.25)
        return paddle.matmul(weights, value).transpose([0, 2, 1, 3]).flatten(2)


def classifier(features):
    return nn.Flatten(), nn.Linear(features, CLASSES)


def convolutional():
    """For images of shape [3, 10, 10]."""
    return Chain(
        nn.Conv2D(3, 7, 3, padding=1, bias_attr=False),
        nn.BatchNorm2D(7, momentum=0.75),
        nn.Silu(),
        nn.AvgPool2D(2),
        nn.Conv2D(7, 4, 3, stride=2),
        nn.Tanh(),
        *classifier(4 * 2 * 2),
    )


def recurrent():
    """For 7 tokens below 11."""
    return Chain(nn.Embedding(11, 9), Lstm(9, 17), *classifier(7 * 17))


def transformer():
    """For 7 tokens below 11."""
    return Chain(
        nn.Embedding(11, 18),
        nn.LayerNorm(18),
        nn.Linear(18, 3 * 18),
        Attention(2, 9),
        nn.Linear(18, 18),
        Residual(4),
        nn.LayerNorm(18),
        nn.Linear(18, 33),
        nn.GELU(),
        nn.Linear(33, 18),
        Residual(4),
        *classifier(7 * 18),
    )
