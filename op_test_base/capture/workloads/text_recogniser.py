"""A training step of a CRNN on four lines of 32 x 320 pixels: convolutions, two LSTM layers, and CTC."""

import paddle
from paddle import Tensor, nn

CHARACTERS, LINES, LONGEST = 6625, 4, 25


class Crnn(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        channels, pools = [3, 64, 128, 256, 256, 512], [(2, 2), (2, 2), (2, 1), (2, 1), (2, 1)]
        for inputs, outputs, pool in zip(channels, channels[1:], pools):
            convolution = nn.Conv2D(inputs, outputs, 3, padding=1, bias_attr=False)
            self.features.append(
                nn.Sequential(convolution, nn.BatchNorm2D(outputs), nn.ReLU(), nn.MaxPool2D(pool))
            )
        self.lstm = nn.LSTM(512, 256, num_layers=2, direction="bidirectional", time_major=True)
        self.classifier = nn.Linear(512, CHARACTERS)

    def forward(self, images: Tensor) -> Tensor:
        columns = self.features(images).squeeze(2).transpose([2, 0, 1])
        return self.classifier(self.lstm(columns)[0])


model = Crnn()
optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
images = paddle.uniform([LINES, 3, 32, 320])
labels, lengths = paddle.randint(1, CHARACTERS, [LINES, LONGEST], "int32"), paddle.to_tensor([25, 7, 16, 11])

logits = model(images)
loss = nn.functional.ctc_loss(logits, labels, paddle.full([LINES], logits.shape[0], "int64"), lengths)
loss.backward()
optimizer.step()
optimizer.clear_grad()
best = logits.detach().argmax(-1)
