"""A training step of ResNet-50 on two images of 224 x 224."""

import paddle

model = paddle.vision.models.resnet50()
optimizer = paddle.optimizer.Momentum(0.001, 0.9, model.parameters(), weight_decay=1e-4)
images, labels = paddle.randn([2, 3, 224, 224]), paddle.randint(0, 1000, [2])

logits = model(images)
loss = paddle.nn.functional.cross_entropy(logits, labels)
loss.backward()
optimizer.step()
optimizer.clear_grad()
