"""Put a watcher between a model and Paddle, without a change to either."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from op_test_base.backend import internals, signatures
from op_test_base.capture.programs import Programs
from op_test_base.capture.stopping import in_main_thread
from op_test_base.capture.watcher import Watcher

import paddle

Function = Callable[..., Any]


@contextlib.contextmanager
def installed(watcher: Watcher) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        hooks = _Hooks(watcher, stack)
        hooks.operators()
        hooks.layers()
        hooks.programs()
        hooks.training()
        hooks.autograd()
        hooks.device()
        yield


class _States(list[Any]):
    """A device's draws are replaced by the CPU's, so both generators are wound back together."""

    of_the_cpu: Any


def _get_states(get: Function, args: Any, kwargs: Any) -> _States:
    states = _States(get(*args, **kwargs))
    states.of_the_cpu = get("cpu")
    return states


def _set_states(put: Function, args: Any, kwargs: Any) -> None:
    put(*args, **kwargs)
    if args and isinstance(args[0], _States):
        put(args[0].of_the_cpu, "cpu")


class _Hooks:
    def __init__(self, watcher: Watcher, stack: contextlib.ExitStack) -> None:
        self._watcher, self._stack = watcher, stack
        self._process = os.getpid()

    def operators(self) -> None:
        watcher, table = self._watcher, internals.registry.operator_table()
        stand_ins = {}
        for op in internals.registry.operator_names():
            function = getattr(table, op)
            stand_ins[id(function)] = self._watched(function, functools.partial(watcher.call, op))
        # A reference is computed with the CPU as the current place. Other threads wait until that is over.
        reader = internals.runtime.place_reader()
        stand_ins[id(reader)] = self._watched(reader, lambda function, *_: function(), may_stop=False)
        # Many of Paddle's modules have taken an operator out of the table, under a name of their own.
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "paddle" and "libpaddle" not in name and "_pir_ops" not in name:
                for key, value in list(getattr(module, "__dict__", {}).items()):
                    if id(value) in stand_ins:
                        self._set(module, key, stand_ins[id(value)])
        for op in signatures.METHODS:
            self._wrap(paddle.Tensor, op.removeprefix("Tensor."), functools.partial(watcher.call, op))
        for owner, name, what in internals.registry.opaque_entries():
            self._wrap(owner, name, functools.partial(self._opaque, name, f"it is {what}"))

    def layers(self) -> None:
        watcher, position = self._watcher, self._watcher.position

        def call(function: Function, args: Any, kwargs: Any) -> Any:
            with watcher.lock:
                position.enter(args[0])
            try:
                result = function(*args, **kwargs)
            finally:
                position.here.layers.pop()
            if not position.here.layers:
                watcher.produced(f"the output of {type(args[0]).__name__}", result)
            return result

        def eagerly(_: Function, args: Any, kwargs: Any) -> Any:
            was_static, position.here.is_static = position.here.is_static, True
            try:
                return call_eagerly(*args, **kwargs)
            finally:
                position.here.is_static = was_static

        def create(function: Function, args: Any, kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            position.add_parameter()
            return result

        self._wrap(paddle.nn.Layer, "__call__", call, is_alone=False)
        self._wrap(paddle.nn.Layer, "create_parameter", create)
        static_function, call_eagerly = internals.programs.static_function()
        self._wrap(static_function, "__call__", eagerly, is_alone=False)

    def programs(self) -> None:
        programs, predictor = Programs(self._watcher), internals.programs.predictor_class()
        for module in internals.programs.loaded_layer_entries():
            self._wrap(module, "_run_dygraph", programs.of_loaded_layer)
        for owner, name, act in (
            (paddle.static.Executor, "run", programs.of_executor),
            (paddle.inference, "create_predictor", programs.create_predictor),
            (predictor, "clone", programs.clone_predictor),
            (predictor, "run", programs.of_predictor),
            # As with `set_device`, the model runs where it is told to.
            (paddle.inference.Config, "enable_custom_device", lambda *_: None),
            (paddle.inference.Config, "enable_use_gpu", lambda *_: None),
        ):
            self._wrap(owner, name, act, is_eager=False)

    def training(self) -> None:
        watcher, position, depth = self._watcher, self._watcher.position, [0]

        def step(function: Function, args: Any, kwargs: Any) -> Any:
            depth[0] += 1
            try:
                result = function(*args, **kwargs)
            finally:
                depth[0] -= 1
            if not depth[0]:
                with watcher.lock:
                    position.end_step()
            return result

        def made(function: Function, args: Any, kwargs: Any) -> Any:
            position.has_optimizer = True
            return function(*args, **kwargs)

        kinds = [paddle.optimizer.Optimizer]
        for kind in kinds:
            kinds += [each for each in kind.__subclasses__() if each not in kinds]
        for kind in [*kinds, paddle.amp.AmpScaler, paddle.amp.GradScaler]:
            for name, act in (("step", step), ("minimize", step), ("__init__", made)):
                if name in vars(kind):
                    self._wrap(kind, name, act, is_alone=False)

    def autograd(self) -> None:
        watcher, (layer, context) = self._watcher, internals.autograd.python_layers()

        def scale(function: Function, args: Any, kwargs: Any) -> Any:
            watcher.scaled(args[-1], result := function(*args, **kwargs))
            return result

        def of_the_user(act: Function, function: Function, args: Any, kwargs: Any) -> Any:
            return (
                function(*args, **kwargs)
                if internals.autograd.is_tap(args[0])
                else act(function, args, kwargs)
            )

        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            return earlier.__get__(None, cls)(*args, **kwargs)

        for (owner, name), is_whole in zip(internals.autograd.backward_entries(), (True, False)):
            self._wrap(owner, name, functools.partial(watcher.backward, is_whole))
        self._wrap(paddle.amp.AmpScaler, "scale", scale)
        self._wrap(
            *internals.autograd.final_hook_entry(), lambda _, args, __: watcher.final_hooks.append(args[0])
        )
        self._wrap(
            *internals.amp.gradient_widener(), lambda _, args, __: internals.amp.widen_gradients(args[0])
        )
        self._wrap(paddle.Tensor, "register_hook", watcher.register_hook)
        self._wrap(paddle.Tensor, "clear_gradient", watcher.clear_gradient)
        earlier = inspect.getattr_static(layer, "apply")
        applying = self._watched(apply, functools.partial(of_the_user, watcher.python_layer))
        self._set(layer, "apply", classmethod(applying))
        self._wrap(context, "backward", functools.partial(of_the_user, watcher.python_backward))

    def device(self) -> None:
        """The model runs where it is told to, whichever device it asks for."""
        device, choose = self._watcher.device, paddle.set_device
        choose(device.paddle_name)
        for owner in (paddle, paddle.device):
            self._wrap(owner, "set_device", lambda *_: choose(device.paddle_name), is_eager=False)

        def switch(function: Function, args: Any, kwargs: Any) -> None:
            function(*args, **kwargs)
            choose(device.paddle_name)

        for name in ("enable_static", "disable_static"):  # each brings a place of its own
            self._wrap(paddle, name, switch, is_eager=False)
        for entry in internals.amp.amp_on_the_cpu() if device.is_cpu else ():
            self._set(*entry)
        if not device.is_cpu:
            self._wrap(paddle, "get_rng_state", _get_states)
            self._wrap(paddle, "set_rng_state", _set_states)

    def _opaque(self, name: str, reason: str, function: Function, args: Any, kwargs: Any) -> Any:
        if (
            name == "check_finite_and_unscale"
        ):  # the loss scaler's; it has a newer form, which can be replayed
            gradients, scale, _, found = args
            found.copy_(
                internals.registry.operator_table().check_finite_and_unscale_(gradients, scale)[1], True
            )
            return gradients, found
        name = args[0] if args and isinstance(args[0], str) and "custom" in name else name
        return self._watcher.opaque(name, reason, function, args, kwargs)

    def _wrap(
        self, owner: Any, name: str, act: Function, is_eager: bool = True, is_alone: bool = True
    ) -> None:
        if function := getattr(owner, name, None):
            self._set(owner, name, self._watched(function, act, is_eager, is_alone))

    def _watched(
        self,
        function: Function,
        act: Function,
        is_eager: bool = True,
        is_alone: bool = True,
        may_stop: bool = True,
    ) -> Function:
        """With `is_alone`, no other thread makes a call meanwhile. A forked process is not watched."""
        watcher, process, stopper = self._watcher, self._process, self._watcher.stopper

        def watched(*args: Any, **kwargs: Any) -> Any:
            if watcher.is_busy or os.getpid() != process:
                return function(*args, **kwargs)
            with watcher.lock if is_alone else contextlib.nullcontext():
                if stopper.has_stopped and may_stop and in_main_thread():
                    stopper.stop()
                if stopper.has_stopped or stopper.has_ended or (is_eager and not paddle.in_dynamic_mode()):
                    return function(*args, **kwargs)
                return act(function, args, kwargs)

        return functools.update_wrapper(watched, function)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self._stack.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._stack.callback(delattr, owner, name)
        setattr(owner, name, value)
