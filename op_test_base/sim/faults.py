"""The faults that can be planted in a kernel, and the triggers that limit when they strike."""

from __future__ import annotations

import re
from dataclasses import dataclass

from op_test_base.core.errors import SetupError
from op_test_base.core.vocabulary import DTYPES

# Kinds of fault, from the fix history of public plugins. E0 is any plainly wrong result.
ROWS = {
    "E0": "wrong values",
    "E1": "partial blocks",
    "E2": "attributes",
    "E3": "axes, ranks and batches",
    "E4": "broadcasting",
    "E5": "0-D, 0-size, lists of one",
    "E6": "views",
    "E7": "overwritten inputs, aliases, several outputs",
    "E8": "special values",
    "E9": "dtypes and narrow types",
    "E10": "repeated indices and ties",
    "E11": "upstream gradients",
    "E12": "stale state",
    "E13": "bounds",
    "E14": "random numbers",
    "E15": "dtype, shape, crash, hang, fallback",
    "E16": "speed",
    "E17": "missing waits",
}
_NUMBER = r"\d{1,9}(\.\d+)?"
_REAL = rf"-?{_NUMBER}(e-?\d\d?)?"
_FACTOR = r"[1-9]\d{0,5}(\.\d+)?"


@dataclass(frozen=True)
class Fault:
    row: str
    effect: str
    # What the plugin is told, if not the fault's own name: a fault of its own, then triggers.
    # `{}` stands for the argument, as in negative_axis=1.
    spelled: str = ""
    argument: str = ""  # a pattern, for a fault that takes one
    fatal: bool = False  # may end or corrupt the process
    callbacks: tuple[str, ...] = ()  # for a fault that only these callbacks of the runtime can have


FAULTS = {
    "zeros": Fault("E0", "every result is zero"),
    "scaled": Fault("E0", "every floating result is 0.2 % too large"),
    "garbage": Fault("E0", "every result is wrong"),
    "last_element": Fault("E1", "the last element is wrong"),
    "tail_unwritten": Fault(
        "E1", "what follows the last whole block of 16 is not written", "tail_unwritten:ragged"
    ),
    "attribute": Fault(
        "E2",
        "attribute N is taken as VALUE, or as 1 - x for `inverted`",
        "attribute={}",
        r"\d+/[\w.+-]+",
        True,
    ),
    "negative_axis": Fault("E3", "wrong if attribute N is negative", "garbage:negative_attribute{}", r"\d+"),
    "no_axes": Fault("E3", "wrong if attribute N is an empty list", "garbage:empty_attribute{}", r"\d+"),
    "high_rank": Fault("E3", "wrong at rank 5 and more", "garbage:high_rank"),
    "first_batch": Fault("E3", "every item along the leading axis repeats the first"),
    "broadcast_x": Fault("E4", "wrong if the first operand has to be expanded", "garbage:broadcast_x"),
    "broadcast_y": Fault("E4", "wrong if the second operand has to be expanded", "garbage:broadcast_y"),
    "unsummed": Fault("E4", "the gradient of a broadcast operand is a mean, not a sum"),
    "zero_rank": Fault("E5", "wrong for a 0-D input", "garbage:first_scalar"),
    "zero_size": Fault("E5", "an error for a 0-size input or result", "error:first_empty"),
    "list_of_one": Fault("E5", "wrong for a list of one input", "garbage:single"),
    "offset_ignored": Fault("E6", "a view is read from the start of its buffer", "offset_ignored:offset"),
    "strides_ignored": Fault(
        "E6", "a view is read as if it had no gaps", "strides_ignored:strided", fatal=True
    ),
    "input_overwritten": Fault("E7", "one element of an input is used as scratch space"),
    "output_aliased": Fault("E7", "a result that equals an input shares its memory"),
    "in_place": Fault("E7", "wrong if an output is also an input", "garbage:in_place"),
    "lone_gradient": Fault("E7", "wrong if not every gradient is asked for", "garbage:partial"),
    "nan_lost": Fault("E8", "NaN is read and written as 0"),
    "infinity": Fault("E8", "wrong if an input holds an infinity", "garbage:infinite"),
    "zero_unsigned": Fault("E8", "-0 is read and written as +0"),
    "flush_denormals": Fault("E8", "denormals are read and written as 0"),
    "hidden_epsilon": Fault("E8", "a comparison takes values within 1e-8 as equal"),
    "nan_between": Fault(
        "E8", "NaN where the first input lies from LOW to HIGH", "nan_between={}", f"{_REAL}/{_REAL}"
    ),
    "through_one": Fault("E8", "float32 values pass through 1 + x, and small ones lose their digits"),
    "coarse_angle": Fault(
        "E8", "an angle beyond LIMIT is reduced with a float32 for 2 pi", "coarse_angle={}", _NUMBER
    ),
    "from_zero": Fault("E8", "a running maximum starts at 0, so negative inputs count as 0"),
    "one_pass_variance": Fault("E8", "layer_norm and batch_norm take the variance as E[x^2] - E[x]^2"),
    "rounded_quotient": Fault(
        "E8", "a remainder is x - y * floor(x / y) where the dtype cannot hold the quotient"
    ),
    "small_variance_lost": Fault("E8", "layer_norm and batch_norm take a variance below 1e-6 as 0"),
    "through_float": Fault(
        "E9", "integers pass through a float of BITS digits", "through_float={}", r"\d\d?"
    ),
    "through_int32": Fault("E9", "int64 passes through int32", "through_int32:int64"),
    "through_float32": Fault("E9", "float64 passes through float32", "through_float32:float64"),
    "tf32": Fault("E9", "float32 inputs keep ten bits of mantissa", "tf32:float32"),
    "half_accumulator": Fault("E9", "sum, mean, cumsum, matmul and bmm accumulate in half precision"),
    "truncated_division": Fault(
        "E9", "floor_divide and remainder round toward zero", "truncated_division:negative"
    ),
    "repeats_lost": Fault("E10", "updates at a repeated index do not add up"),
    "ties": Fault("E10", "ties are broken at random"),
    "upstream_ignored": Fault("E11", "the upstream gradient is taken as ones"),
    "upstream_permuted": Fault("E11", "the upstream gradient is shifted by one element"),
    "upstream_averaged": Fault("E11", "the upstream gradient is replaced by its mean"),
    "stale_result": Fault("E12", "a call with known shapes returns the earlier result"),
    "stale_attributes": Fault("E12", "a call with known shapes uses the earlier attributes", fatal=True),
    "uncleared": Fault("E12", "the result is added to what its memory held"),
    "leak": Fault("E12", "the memory of every result is never freed"),
    "race": Fault("E12", "in every third call, one element is wrong"),
    "overrun": Fault("E13", "one block of 256 bytes too many is written"),
    "index16": Fault("E13", "past element 2^15, reads wrap around and writes are lost"),
    "index32": Fault("E13", "past element 2^31, reads wrap around and writes are lost"),
    "biased": Fault("E14", "one value in four is the larger of two draws"),
    "seed_ignored": Fault("E14", "paddle.seed has no effect"),
    "same_numbers": Fault("E14", "every call draws the same numbers"),
    "unchecked_index": Fault("E13", "an index out of range is followed outside the tensor", fatal=True),
    "clamped_index": Fault("E13", "an index out of range counts as the nearest one, which is harmless"),
    "trapped_index": Fault("E13", "after the error for an index out of range, every kernel fails"),
    "like_gpu": Fault("E8", "the kernel behaves as Paddle's GPU kernel does, which is mostly right"),
    "wrong_dtype": Fault("E15", "the right values in another dtype", fatal=True),
    "wrong_shape": Fault("E15", "the right values under an extra leading axis", fatal=True),
    "error": Fault("E15", "the device reports an error"),
    "sticky_error": Fault("E15", "an error, after which every kernel fails"),
    "explained_error": Fault("E15", "the driver writes its reason to stderr, then reports an error"),
    "unimplemented": Fault("E15", "the kernel only throws Unimplemented"),
    "thread_crash": Fault("E15", "a segmentation fault in a thread of the plugin's own", fatal=True),
    "crash": Fault("E15", "a segmentation fault", fatal=True),
    "abort": Fault("E15", "abort()", fatal=True),
    "hang": Fault("E15", "the kernel never returns", fatal=True),
    "cpu_fallback": Fault("E15", "the kernel is not registered, so Paddle runs it on the CPU", fatal=True),
    "delay": Fault("E16", "each call takes MICROSECONDS longer on the device", "delay={}", _NUMBER),
    "slower": Fault("E16", "each call takes FACTOR times as long, which is 1 or more", "slower={}", _FACTOR),
    "cliff": Fault("E16", "FACTOR times as long if the last axis is no multiple of 16", "cliff={}", _FACTOR),
    "needless_wait": Fault(
        "E16", "the kernel blocks the host until the device is idle", "needless_wait={}", f"({_NUMBER})?"
    ),
    "compile": Fault("E16", "the first call with each new shape takes SECONDS", "compile={}", _NUMBER),
    "no_wait": Fault(
        "E17",
        "the wait returns at once",
        callbacks=("stream_wait_event", "synchronize_stream", "synchronize_event", "synchronize_device"),
    ),
    "always_ready": Fault("E17", "unfinished work is called done", callbacks=("query_event", "query_stream")),
    "no_record": Fault("E17", "the event stays as it was", callbacks=("record_event",)),
    "late_read": Fault(
        "E17",
        "the host's buffer is read after the call has returned",
        callbacks=("memory_copy_h2d", "async_memory_copy_h2d"),
    ),
    "scratch_freed": Fault(
        "E17", "the staging buffer goes to the next copy while in use", callbacks=("async_memory_copy_h2d",)
    ),
    "unordered": Fault(
        "E17",
        "the source is read without waiting for the stream",
        callbacks=(
            *("async_memory_copy_d2h", "async_memory_copy_d2d"),
            *("xccl_all_reduce", "xccl_reduce", "xccl_reduce_scatter", "xccl_broadcast"),
            *("xccl_all_gather", "xccl_all_to_all", "xccl_send"),
        ),
    ),
}

# Each with the row under which a mutant with that trigger is counted. A dtype's is E9, outputN's E7.
TRIGGERS = {
    "rank4": "E3",
    "ragged": "E1",
    "large": "E1",
    "dygraph": "E0",
    "static": "E0",
    "first": "E12",
    "second": "E12",
    "nan": "E8",
    "negative": "E8",
    "empty": "E5",
    "zero_rank": "E5",
    "high_rank": "E3",
    "nonfinite": "E8",
    "broadcast": "E4",
    "view": "E6",
    "same_input": "E7",
}
_OF_A_TENSOR = r"[io]\d\d?\.(ndim|size|shape-?\d|len|given|min|max|absmax)"
_TERM = rf"({_OF_A_TENSOR}|a\d\d?(\.len|\.item-?\d\d?)?)(%[1-9]\d{{0,8}})?"
_WHERE = rf"where=({_TERM}/(eq|ne|gt|lt)|i\d\d?/has)/({_TERM}|(?![iao]\d)[\w.+-]{{1,40}})"
# Triggers with numbers: how each is written, and its pattern.
_NUMBERED_TRIGGERS = {
    "outputN": r"output\d{1,9}",
    "elements=N": r"elements=\d{1,18}",
    "length=N[/AXIS[/INPUT]]": r"length=\d{1,18}(/-?\d(/\d\d?)?)?",
    "shorter=N/AXIS[/INPUT]": r"shorter=\d{1,18}/-?\d(/\d\d?)?",
    "ragged=N": r"ragged=[1-9]\d{0,8}",
    "rank=N": r"rank=\d",
    "inputs=N": r"inputs=\d{1,9}",
    "masked=N": r"masked=[1-9]\d{0,8}",
    "given=N/VALUE": r"given=\d\d?/-?\d{1,18}",
    "least=N/VALUE": r"least=\d\d?/-?\d{1,18}",
    "shape=2x3x4": r"shape=\d{1,18}(x\d{1,18})*",
    "call=N": r"call=\d{1,18}",
    "where=TERM/RELATION/VALUE": _WHERE,
}


def is_traced(trigger: str) -> bool:
    """Whether `control.trace` reports that a call met it. These others need an argument or a trial run."""
    return "=" not in trigger and trigger not in ("empty", "zero_rank", "nonfinite", "first")


def spell_out(text: str) -> str:
    """A list of `kernel:fault[:trigger]` in the plugin's terms, or a SetupError that says what is wrong."""
    items = {}
    for item in filter(str.strip, text.split(",")):
        kernel, _, fault = "".join(item.split()).partition(":")
        if not kernel or not fault:
            raise SetupError(f"{item.strip()!r} is not kernel:fault or kernel:fault:trigger")
        if kernel in items:
            raise SetupError(f"{kernel} is given two faults; a kernel takes one at a time")
        items[kernel] = f"{kernel}:{spell_out_fault(fault)}"
        name = re.split("[:=]", fault)[0]
        if (callbacks := FAULTS[name].callbacks) and kernel not in callbacks:
            raise SetupError(f"the fault {name} is not for {kernel}, but for {', '.join(callbacks)}")
    return ",".join(items.values())


def spell_out_fault(text: str) -> str:
    named, *triggers = text.split(":")
    name, _, argument = named.partition("=")
    if name not in FAULTS:
        raise SetupError(f"{name!r} is no fault; the faults are {', '.join(FAULTS)}")
    fault = FAULTS[name]
    if not re.fullmatch(fault.argument, argument, re.ASCII):
        wanted = f"needs an argument after `=`: {fault.effect}" if fault.argument else "takes no argument"
        raise SetupError(f"the fault {name} {wanted}")
    for trigger in triggers:
        if not re.fullmatch("|".join([*TRIGGERS, *DTYPES, *_NUMBERED_TRIGGERS.values()]), trigger, re.ASCII):
            known = ", ".join([*TRIGGERS, *_NUMBERED_TRIGGERS])
            raise SetupError(f"{trigger!r} is no trigger; use a dtype, {known}")
    if triggers and (name == "cpu_fallback" or fault.callbacks):
        raise SetupError(f"the fault {name} takes no trigger")
    return ":".join([(fault.spelled or name).format(argument), *triggers])
