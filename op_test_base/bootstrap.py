"""All set-up of a process. Paddle loads its plugins as it starts, so some of it has to come before that."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any, NoReturn

from op_test_base.core import settings
from op_test_base.core.errors import SetupError

_PLUGIN_FOLDER = "CUSTOM_DEVICE_ROOT"
# What the children of a fork server would otherwise each import. None of it opens a device.
_PRELOADED = ("scipy.special", "op_test_base.ranks.base", "op_test_base.runner.worker")


def load_paddle() -> None:
    """Import Paddle, with the chosen device and with the dispatch trace ready. Safe to call again."""
    prepare()
    _install_trace()


def prepare() -> None:
    """Point Paddle at the chosen cards and, if the device is `sim`, at the simulated NPU."""
    before = os.environ.get(_PLUGIN_FOLDER)
    if _choose_plugin() and "paddle" in sys.modules:
        if before == os.environ[_PLUGIN_FOLDER] or not _can_start_again():
            raise SetupError(
                "Paddle was imported before the simulated NPU was set up, and it loads plugins only then. "
                "Use npu-qualify run, or put `from op_test_base import OpTest` before `import paddle`."
            )
        sys.stdout.flush()
        sys.stderr.flush()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def serve_forks() -> NoReturn:
    """The fork server: import Paddle but for its devices, which each child opens for itself."""
    from op_test_base.supervisor import server

    gc.disable()  # Paddle's import makes a great many objects, all of which stay
    given = dict(os.environ)
    init_devices = _import_without_devices()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()

    def open_devices() -> None:
        _choose_plugin()
        init_devices()

    server.serve(
        open_devices, {name: value for name, value in os.environ.items() if given.get(name) != value}
    )


@functools.cache
def _install_trace() -> None:
    # Paddle says so on every import, though nothing here compiles through it.
    warnings.filterwarnings("ignore", "No ccache found")
    from op_test_base.backend import trace

    trace.install()


def _choose_plugin() -> bool:
    """Whether Paddle has yet to load the simulated NPU."""
    device = settings.device()
    if device and device.cards and device.card_flag in os.environ:  # Paddle opens no other card
        os.environ[device.card_flag] = ",".join(map(str, device.cards))
    if device is None or device.name != "sim":
        return False
    from op_test_base.sim import build, control
    from op_test_base.sim import settings as sim_settings

    if control.is_loaded():
        return False
    sim_settings.export()
    os.environ[_PLUGIN_FOLDER] = str(build.library().parent)
    return True


def _import_without_devices() -> Callable[[], None]:
    """Returns the function with which Paddle would have loaded the plugins and started their drivers.

    Paddle's modules choose their back end by the plugins' device types, so those are told in advance.
    """
    execute = ExtensionFileLoader.exec_module
    native: dict[str, Any] = {}
    types: list[str] = []
    is_importing = True

    def hold_back() -> None:
        types.extend(_device_types(native["init_devices"], native["get_all_custom_device_type"]))

    stand_ins = {
        "init_devices": hold_back,
        "get_all_custom_device_type": lambda: (
            types if is_importing else native["get_all_custom_device_type"]()
        ),
        "is_compiled_with_custom_device": lambda name: (
            name in types if is_importing else native["is_compiled_with_custom_device"](name)
        ),
    }

    def substitute(loader: ExtensionFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        if module.__name__.endswith("libpaddle") and not native:
            native.update({name: getattr(module, name) for name in stand_ins})
            vars(module).update(stand_ins)

    ExtensionFileLoader.exec_module = substitute  # type: ignore[assignment, method-assign]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using CUSTOM_DEVICE version Paddle")
            _install_trace()
    finally:
        ExtensionFileLoader.exec_module = execute  # type: ignore[method-assign]
        is_importing = False
    return native["init_devices"]


def _device_types(init_devices: Callable[[], None], ask: Callable[[], list[str]]) -> list[str]:
    """That of the named device, or else those that a process finds which loads the plugins and ends."""
    from op_test_base.supervisor.process import Died, Process
    from op_test_base.supervisor.server import START_SECONDS

    if device := settings.device():
        return [] if device.name == "cpu" else [device.device_type]

    def look(channel: Any) -> None:
        init_devices()
        channel.send(ask() or [])

    with contextlib.closing(Process.fork(look)) as process, contextlib.suppress(Died):
        return process.receive(START_SECONDS)
    return []  # the first worker will die too, and say how


def _can_start_again() -> bool:
    """Only while unittest or a script is still importing: nothing else has happened yet that would repeat."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    if spec:
        return spec.name == "unittest.__main__" and _called_only_by("importlib", "unittest", "runpy")
    return os.path.isfile(getattr(main, "__file__", "")) and _called_only_by("importlib")


def _called_only_by(*packages: str) -> bool:
    """Whether every function on the stack, as opposed to a module's top level, is theirs or ours."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name != "<module>" and package not in (*packages, "op_test_base"):
            return False
    return True
