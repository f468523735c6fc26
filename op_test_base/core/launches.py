"""Read the dispatch trace: the log in which Paddle says which kernels it chose, and for which device."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from op_test_base.core.vocabulary import Mode
from op_test_base.operators import facts


class Launch(NamedTuple):
    kernel: str
    dtype: str
    backend: str  # "CPU" or a plugin's device type; none where the trace does not say
    view: bool = False  # a kernel that only rewrites strides
    op: str = ""  # the operator, in a legacy program

    def is_on(self, backend: str) -> bool:
        return self.backend in (backend, "")

    @property
    def is_plumbing(self) -> bool:
        return self.kernel in facts.PLUMBING


ATTRIBUTE = "attribute"  # the `op` of a kernel that only turns an attribute into a tensor on the host
CUSTOM = "custom"  # the `op` of a custom operator: one function of the vendor's, for any place and dtype
_DYGRAPH = re.compile(
    r"API (?:dist branch: )?kernel key: \[(\w+), [^\n]*, (\w+)\]\n((?:[^\n]*\n){0,4}?)"
    r"[^\n]*\] (\w+) (?:API )?kernel: \{([^}]*)\}"
    r"([^\n]*\n[^\n]*\] Trans2Contiguous)?"
)
_CUSTOM = re.compile(r"Run Kernel of (?:Grad )?Custom Op: (\w+)")
SPARSE_NOTE = "Sparse format: "  # a line of our own, since Paddle logs the operator and not its kernel
_SPARSE = re.compile(
    SPARSE_NOTE + r"(coo|csr)\n(?:[^\n]*\n){0,4}?[^\n]*\] (\w+?)_?(_grad)? api sparse kernel key: "
    r"\[(\w+), [^\n]*, (\w+)\]\n((?:[^\n]*\n){0,4}?)[^\n]* api sparse kernel: "
)
_LOWERED = re.compile(
    r'kernel_key:<backend:(\w+)\|[^|]*\|dtype:(\w+)>,kernel_name:"(custom_op\.)?(\w+)"([^\n]*)'
)
_LEGACY_KERNEL = re.compile(r"Kernel Signature - name: (\w+);")
_LEGACY_CHOICE = re.compile(
    r"\] (\w+) : finally selected kernel_key: \{data_type\[(.+?)\]; .*?place\[Place\((\w+)"
)
_THREAD = re.compile(r"^(?=[IWEF]\d{4} [\d:.]+ +(\d+) )", re.MULTILINE)
_RAISER = re.compile(r"pd_op\.(\w+?)_? raises")
_CPP_DTYPES = {
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "complex<float>": "complex64",
    "complex<double>": "complex128",
}
# The trace itself: glog's information with its continuation lines, and printed programs.
_TRACE_LINE = re.compile(
    r"I\d{4} \d\d:|W\d{4} .* eager_utils\.cc:|\s*\((%\d+[,% \d]*)?\) = |[][{},\s]*$|IR (before|after) "
    r'|\s*backend: |"(output|attribute)":|\s+"[^"]*",?$|' + SPARSE_NOTE
)
_MOST_LINES, _MOST_COLUMNS = 40, 400


def launches_in(log: str, modes: Iterable[Mode]) -> list[Launch]:
    return [launch for mode in modes for launch in _PARSERS[mode](log)]


def own_kernels(
    launches: Iterable[Launch], backend: str, offered: Container[str], tested: Container[str] = ()
) -> list[str]:
    """The plugin's kernels among those launched, by their last launch. Only they can be at fault."""
    names = [
        launch.kernel
        for launch in launches
        if launch.is_on(backend)
        and (launch.kernel in offered or launch.op == CUSTOM)
        and launch.op != ATTRIBUTE
        if launch.kernel in tested
        or launch.kernel.startswith("memcpy")
        or not (launch.view or launch.is_plumbing)
    ]
    return list(dict.fromkeys(reversed(names)))[::-1]


def raising_kernel(log: str) -> str | None:
    """The one in which an error came, where an executor has logged that."""
    match = _RAISER.search(log)
    return match[1] if match else None


def other_output(log: str) -> str:
    """The end of what else was written meanwhile: that is where drivers explain their errors."""
    return "\n".join(line[:_MOST_COLUMNS] for line in other_lines(log)[-_MOST_LINES:])


def other_lines(log: str) -> list[str]:
    return [line for line in log.split("\n") if not _TRACE_LINE.match(line)]


def by_thread(log: str, first: int) -> dict[int, str]:
    """A line without the mark of a thread goes with the line before it, and at the start to `first`."""
    if set(_THREAD.findall(log)) <= {str(first)}:
        return {first: log}
    head, *rest = _THREAD.split(log)
    texts = {first: [head]}
    for thread, text in zip(rest[::2], rest[1::2]):
        texts.setdefault(int(thread), []).append(text)
    return {thread: "".join(parts) for thread, parts in texts.items()}


def unfinished(log: str) -> int:
    """Where a launch begins of which only the first line has been written yet; else the length."""
    start = log.rfind("API kernel key")
    return start if start >= 0 and "kernel: {" not in log[start:] else len(log)


def _dygraph_launches(log: str) -> Iterator[Launch]:
    for position, part in enumerate(_CUSTOM.split(log) if "Custom Op" in log else [log]):
        yield from [Launch(part, "", "", op=CUSTOM)] if position % 2 else _api_launches(part)
    for form, op, ending, backend, dtype, between in _SPARSE.findall(log) if SPARSE_NOTE in log else ():
        kernel = (op if form in op else f"{op}_{form}") + ending
        yield Launch(kernel, dtype, "CPU" if "fallbacking" in between else backend)


def _api_launches(log: str) -> Iterator[Launch]:
    for backend, dtype, between, kernel, signature, gathered in _DYGRAPH.findall(log):
        is_view = "STRIDED" in signature
        # Paddle does not log its choice of `contiguous` or `strided_copy`. It looks them up under the
        # tensor's own place and dtype, and raises rather than fall back (PD_VISIT_KERNEL in
        # phi/core/visit_type.h). So they follow from the calls that always lead to them.
        if gathered:
            yield Launch("contiguous", dtype, backend)
        yield Launch(kernel, dtype, "CPU" if "fallbacking" in between else backend, is_view)
        if is_view and kernel == "as_strided_grad":  # copies its upstream gradient into a view
            yield Launch("strided_copy", dtype, backend)


def _static_launches(log: str) -> Iterator[Launch]:
    for backend, dtype, custom, kernel, attributes in _LOWERED.findall(log):
        is_attribute = kernel.startswith("full") and "place:Place(cpu)" in attributes
        if custom:
            yield Launch(kernel, "", "" if backend == "Undefined" else backend, op=CUSTOM)
        elif backend != "Undefined":
            yield Launch(kernel, dtype, backend, op=ATTRIBUTE if is_attribute else "")


def _legacy_launches(log: str) -> Iterator[Launch]:
    for operator_log in log.split("] Start run ")[1:]:
        if choice := _LEGACY_CHOICE.search(operator_log):
            op, cpp_type, place = choice.groups()
            kernel = _LEGACY_KERNEL.search(operator_log, 0, choice.start())
            cpp_type = cpp_type.rpartition("::")[2]
            dtype = _CPP_DTYPES.get(cpp_type, cpp_type.removesuffix("_t"))
            backend = "CPU" if place == "cpu" else place
            if dtype.startswith("RAW"):
                yield Launch(op, "", backend, op=CUSTOM)
            else:
                yield Launch(kernel[1] if kernel else op, dtype, backend, op=op)


_PARSERS = {Mode.DYGRAPH: _dygraph_launches, Mode.STATIC: _static_launches, Mode.LEGACY: _legacy_launches}
