"""The programs that a script runs by itself take the route of a saved model: one operator at a time."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import internals
from op_test_base.backend.modes.guards import dygraph_on, static_on, stride_kernels
from op_test_base.backend.tensors import to_device, to_host, to_paddle
from op_test_base.capture import saved
from op_test_base.capture.catalogue import Form, Source
from op_test_base.capture.interpreter import Interpreter
from op_test_base.capture.invocation import dtype_name
from op_test_base.capture.watcher import Function, Watcher
from op_test_base.core.call import flatten
from op_test_base.core.errors import first_line
from op_test_base.core.launches import Launch
from op_test_base.core.vocabulary import Mode

import paddle

_LEGACY = Source(Form.SAVED, Path("program.pdmodel"))
_EXECUTOR_RUN = inspect.signature(paddle.static.Executor.run)


@dataclass
class _Predictor:
    source: Source
    launches: list[Launch] = field(default_factory=list)  # Paddle chooses its kernels as it is made
    model: saved.Model | None = None


class Programs:
    """Each public method stands in for a function of Paddle's, and is given that with its arguments."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._position, self._device = watcher, watcher.position, watcher.device
        self._predictors: dict[int, _Predictor] = {}

    def of_executor(self, function: Function, args: Any, kwargs: Any) -> Any:
        given = _EXECUTOR_RUN.bind(*args, **kwargs)
        given.apply_defaults()
        asked = given.arguments
        feed = next(iter(flatten(asked["feed"] or {})))
        wanted = [] if asked["fetch_list"] is None else flatten(asked["fetch_list"])
        if feed or wanted:
            self._position.enter_program()
        else:
            self._position.add_parameter()

        def interpreted() -> list[Any]:
            program = paddle.static.default_main_program() if asked["program"] is None else asked["program"]
            scope = asked["scope"] or paddle.static.global_scope()
            arrays = self._executed(internals.programs.uncompiled(program), feed, wanted, scope)
            self._watcher.produced("what the program fetches", arrays)
            if asked["return_numpy"]:
                return list(map(to_paddle, arrays))
            return [internals.tensors.dense_tensor(to_paddle(each), paddle.CPUPlace()) for each in arrays]

        return self._or_whole(interpreted, function, args, kwargs)

    def of_loaded_layer(self, function: Function, args: Any, kwargs: Any) -> Any:
        layer, inputs, holder = args[:3]

        def interpreted() -> Any:
            with self._watcher.busy():
                given, names, tensors, wanted = internals.programs.loaded_program(layer, holder)
                program, values = internals.programs.as_pir(given, dict.fromkeys(names), wanted)
            for name, each in zip(names, inputs, strict=True):
                is_tensor = isinstance(each, paddle.Tensor)
                tensors[name] = each.contiguous() if is_tensor else to_device(each, self._device.place)
            found: dict[str, np.ndarray] = {}
            with self._as_a_program():
                interpreter = self._interpreter(
                    lambda name, _: tensors[name], found if program is not given else None
                )
                outputs = interpreter.evaluate(program, values)
            self._run_as_legacy(given, wanted, saved.Model(_LEGACY, program, {}, found, values), names)
            return outputs[0] if len(outputs) == 1 else outputs

        return self._or_whole(interpreted, function, args, kwargs)

    def create_predictor(self, function: Function, args: Any, kwargs: Any) -> Any:
        config = args[0] if args else kwargs["config"]
        made = _Predictor(Source(Form.SAVED, Path(config.prog_file()), Path(config.params_file())))
        with self._watcher.busy():
            if not self._device.is_cpu:
                config.enable_custom_device(self._device.device_type, self._device.cards[0])
            predictor = self._watcher.traced(lambda: function(config), made.launches, list(Mode))
            with contextlib.suppress(Exception):  # it is then run whole, and reported
                made.model = saved.opened(made.source)  # now, since its files may be temporary
        self._predictors[id(predictor)] = made
        return predictor

    def clone_predictor(self, function: Function, args: Any, kwargs: Any) -> Any:
        with self._watcher.busy():
            clone = self._watcher.traced(lambda: function(*args, **kwargs), [], list(Mode))
        if known := self._predictors.get(id(args[0])):
            self._predictors[id(clone)] = known
        return clone

    def of_predictor(self, function: Function, args: Any, kwargs: Any) -> Any:
        """Its passes make it another program than the saved one, so it is run as it is, too."""
        predictor, inputs = args[0], [*args[1:], *kwargs.values()]
        known, results = self._predictors.get(id(predictor)), []
        self._position.enter_program()
        if not (known and known.model):
            return self._watcher.opaque(
                "program", "its predictor's model cannot be read", function, args, kwargs
            )

        def read(names: list[str], handle: Function) -> list[np.ndarray]:
            return [to_host(handle(name).copy_to_cpu()) for name in names]

        def predicted() -> list[np.ndarray]:
            results.append(function(*args, **kwargs))
            if inputs:
                return list(map(to_host, results[0]))
            return read(predictor.get_output_names(), predictor.get_output_handle)

        def interpreted() -> saved.Model:
            assert known and known.model
            names = predictor.get_input_names()
            arrays = list(map(to_host, inputs[0])) if inputs else read(names, predictor.get_input_handle)
            model = replace(known.model, feed=dict(zip(names, arrays)))
            with self._as_a_program():
                self._watcher.produced(
                    "the predictor's output", saved.evaluate(model, model.feed, self._position)
                )
            return model

        model = self._or_whole(interpreted, function, args, kwargs)
        if not isinstance(model, saved.Model):
            return model
        with self._watcher.busy():
            self._watcher.predict(model, predicted, known.launches)
        return results[0]

    def _or_whole(self, interpreted: Callable[[], Any], function: Function, args: Any, kwargs: Any) -> Any:
        """If the error is the script's own, Paddle then raises it in its own words."""
        try:
            return interpreted()
        except Exception as error:
            reason = f"its program cannot be run one operator at a time: {first_line(error)}"
        return self._watcher.opaque("program", reason, function, args, kwargs)

    def _executed(self, given: Any, feed: dict[str, Any], wanted: list[Any], scope: Any) -> list[np.ndarray]:
        with self._watcher.busy():
            program, values = internals.programs.as_pir(given, feed, wanted)
        rates = internals.programs.scheduled_rate(given)

        def find(name: str, value: Any) -> Any:
            if name in feed:
                fed = np.asarray(to_host(feed[name]), np.dtype(dtype_name(value.dtype)))
                return to_device(fed, self._device.place)
            if (held := internals.programs.in_scope(scope, name)) is None:
                raise LookupError(f"{name} is neither fed nor set")
            if name in rates:
                return to_device(
                    dtypes.narrow(np.full(held.shape, rates[name]), to_host(held).dtype), self._device.place
                )
            is_misplaced = held.place.is_cpu_place() != self._device.is_cpu
            return to_device(to_host(held), self._device.place) if is_misplaced else held

        found: dict[str, np.ndarray] = {}
        with self._as_a_program(), paddle.no_grad():
            interpreter = self._interpreter(find, found if program is not given else None)
            outputs = interpreter.evaluate(program, values)
            for name, tensor in interpreter.named.items():
                if name not in feed and isinstance(tensor, paddle.Tensor):
                    internals.tensors.share(scope.var(name).get_tensor(), tensor)
        self._run_as_legacy(given, wanted, saved.Model(_LEGACY, program, {}, found, values), list(feed))
        return list(map(to_host, outputs))

    def _run_as_legacy(self, given: Any, wanted: list[Any], model: saved.Model, fed: list[str]) -> None:
        """A legacy executor launches other kernels than its program's translation, so it is run too, apart.

        The weights of `model` are all that the translation has read, as it was before.
        """
        if given is model.program or self._device.is_cpu:
            return
        feed = {name: model.weights.pop(name) for name in fed if name in model.weights}
        ops = model.program.global_block().ops
        held = {op.attrs()["parameter_name"]: op.result(0) for op in ops if op.name() == "builtin.parameter"}

        def run() -> list[Any]:
            arrays, inputs = (
                {name: to_paddle(each) for name, each in part.items()} for part in (model.weights, feed)
            )
            with static_on(self._device), internals.programs.legacy_programs():
                fetched = internals.programs.fetch(given, self._device.place, inputs, wanted, True, arrays)
            return [to_host(each) for each in (*fetched, *(arrays[name] for name in held))]

        with self._watcher.busy():
            self._watcher.predict(
                replace(model, feed=feed, outputs=[*model.outputs, *held.values()]), run, []
            )

    def _interpreter(
        self, find: Callable[[str, Any], Any], found: dict[str, np.ndarray] | None
    ) -> Interpreter:
        """`found` gets a copy of each tensor as the program is given it."""

        def copied(name: str, value: Any) -> Any:
            tensor = find(name, value)
            if found is not None:
                found[name] = to_host(tensor)
            return tensor

        return Interpreter(copied, self._position.origin().line, self._position)

    @contextlib.contextmanager
    def _as_a_program(self) -> Iterator[None]:
        """An executor makes no views, but launches the device's kernels for them."""
        with dygraph_on(self._device), stride_kernels(False):
            yield
