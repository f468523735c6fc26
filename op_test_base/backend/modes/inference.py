"""Run a Case as it is deployed: saved as a model, rewritten by passes, and run by `paddle.inference`."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from op_test_base.backend import Device, cpu, internals
from op_test_base.backend.modes.guards import static_on
from op_test_base.backend.tensors import to_host, to_paddle
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Case, Observation
from op_test_base.core.vocabulary import Mode

import paddle


def run(case: Case, device: Device, trace: Trace, mode: Mode) -> Observation:
    is_legacy = mode is Mode.LEGACY
    with (
        tempfile.TemporaryDirectory() as folder,
        static_on(cpu()),
        internals.programs.legacy_programs() if is_legacy else contextlib.nullcontext(),
    ):
        feed = _save(case, f"{folder}/model")
        weights = Path(folder, "model.pdiparams")
        weights.touch()  # Paddle writes none for a model without any
        config = configured(Path(folder, "model.pdmodel" if is_legacy else "model.json"), weights, device)
        if is_legacy:
            config.pass_builder().set_passes(list(case.passes))
        else:
            config.enable_custom_passes(list(case.passes), True)
        return predict(config, feed, trace, mode)


def configured(program: Path, weights: Path, device: Device) -> Any:
    config = paddle.inference.Config(str(program), str(weights))
    if not device.is_cpu:
        config.enable_custom_device(device.device_type, device.cards[0])
    config.enable_new_executor(True)
    config.enable_new_ir(program.suffix == ".json")
    return config


def predict(config: Any, feed: dict[str, np.ndarray], trace: Trace, mode: Mode) -> Observation:
    with trace.dispatches(mode):
        predictor = paddle.inference.create_predictor(config)
        for name in predictor.get_input_names():
            predictor.get_input_handle(name).copy_from_cpu(feed[name])
        predictor.run()
    handles = map(predictor.get_output_handle, predictor.get_output_names())
    return Observation([to_host(handle.copy_to_cpu()) for handle in handles])


def _save(case: Case, prefix: str) -> dict[str, np.ndarray]:
    """Returns the arrays that have to be fed."""
    arrays = {f"input_{position}": to_paddle(array) for position, array in enumerate(case.inputs)}
    weights = [name for position, name in enumerate(arrays) if position in case.weights]
    with (
        internals.programs.scope() as variables,
        paddle.static.scope_guard(variables),
        paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()),
    ):
        values: dict[str, Any] = {}
        for name, array in arrays.items():
            declare = paddle.static.create_parameter if name in weights else paddle.static.data
            values[name] = declare(name=name, shape=list(array.shape), dtype=array.dtype)
        for name in weights:
            variables.var(name).get_tensor().set(arrays[name], cpu().place)
        outputs = case.function(list(values.values()))
        fed = [value for name, value in values.items() if name not in weights]
        paddle.static.save_inference_model(prefix, fed, outputs, paddle.static.Executor(cpu().place))
    return arrays
