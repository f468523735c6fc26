"""Training by an Executor, with a scheduled rate; then the saved model is loaded and run."""

import numpy as np

import paddle
from paddle import nn, static

paddle.enable_static()
x, label = static.data("x", [None, 2, 6, 6]), static.data("label", [None, 1], "int64")
features = nn.functional.relu(nn.BatchNorm2D(3)(nn.Conv2D(2, 3, 3)(x)))
pooled = nn.functional.avg_pool2d(features, 2).transpose([0, 2, 3, 1]).reshape([-1, 12])
logits = static.nn.fc(paddle.concat([nn.functional.dropout(pooled, 0.2), pooled], axis=1), 4)
loss = nn.functional.cross_entropy(logits, label)
rate = paddle.optimizer.lr.StepDecay(0.05, 1)
paddle.optimizer.Adam(rate).minimize(loss)
executor = static.Executor()
executor.run(static.default_startup_program())
for _ in range(3):
    feed = {
        "x": np.random.normal(size=(5, 2, 6, 6)).astype("float32"),
        "label": np.random.randint(0, 4, (5, 1)),
    }
    print(executor.run(feed=feed, fetch_list=[loss]))
    rate.step()
static.save_inference_model("exported/net", [x], [logits], executor)
program, names, outputs = static.load_inference_model("exported/net", executor)
print(executor.run(program, {names[0]: feed["x"]}, outputs)[0].shape)
