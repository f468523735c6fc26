"""The faults that can be planted in a kernel, and the triggers that limit when they strike."""

from __future__ import annotations

import re

from op_test_base.errors import SetupError

FAULTS = (
    "zeros",
    "scaled",
    "last_element",
    "crash",
    "abort",
    "hang",
    "error",
    "sticky_error",
    "cpu_fallback",
)
DTYPES = (
    "bool", "int8", "uint8", "int16", "int32", "int64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip
TRIGGERS = ("rank4", "ragged", "large", "dygraph", "static", "second", "nan", "negative")


def check(text: str) -> None:
    """Raise SetupError unless the text is a list of `kernel:fault[:trigger]`."""
    for item in filter(str.strip, text.split(",")):
        kernel, fault, *triggers = [part.strip() for part in (item if ":" in item else item + ":").split(":")]
        if not kernel or fault not in FAULTS:
            raise SetupError(f"{item!r} is not kernel:fault[:trigger]; the faults are {', '.join(FAULTS)}")
        for trigger in triggers:
            if trigger not in (*TRIGGERS, *DTYPES) and not re.fullmatch(r"output\d", trigger):
                raise SetupError(f"{trigger!r} is no trigger; use a dtype, outputN, {', '.join(TRIGGERS)}")
