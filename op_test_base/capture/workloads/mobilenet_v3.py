"""A training step of MobileNetV3-Large on two images of 224 x 224."""

import paddle

model = paddle.vision.models.mobilenet_v3_large()
optimizer = paddle.optimizer.RMSProp(1e-4, momentum=0.9, parameters=model.parameters())
images, labels = paddle.randn([2, 3, 224, 224]), paddle.randint(0, 1000, [2])

logits = model(images)
loss = paddle.nn.functional.cross_entropy(logits, labels)
loss.backward()
optimizer.step()
optimizer.clear_grad()
