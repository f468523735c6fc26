"""A model is exported, and served by a predictor. A pool of threads prepares the requests."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import paddle
from paddle import nn

net = nn.Sequential(
    nn.Conv2D(3, 4, 3), nn.Mish(), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 6), nn.Softmax()
)
net.eval()
paddle.jit.save(net, "served/net", [paddle.static.InputSpec([None, 3, 8, 8], name="image")])
config = paddle.inference.Config("served/net.json", "served/net.pdiparams")
if (device := paddle.get_device()) != "cpu":
    config.enable_custom_device(device.partition(":")[0], 0)
predictor = paddle.inference.create_predictor(config)


def prepared(seed: int) -> np.ndarray:
    image = paddle.to_tensor(np.random.default_rng(seed).random((1, 3, 12, 12), "float32"))
    image = nn.functional.interpolate(image, [8, 8], mode="bilinear")
    return ((image - image.mean()) / image.max()).numpy()


with ThreadPoolExecutor(2) as pool:
    for request in pool.map(prepared, range(3)):
        predictor.get_input_handle("image").copy_from_cpu(request)
        predictor.run()
        print(predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu().argmax())
