"""Where Paddle's GPU kernels differ from the suite's references. Vendors compile them for their own cards.

Each `source` is a path in Paddle's repository, under paddle/phi/kernels. A `when` is a condition on the
operator's parameters, as in a device file. docs/checks.md gives the rules.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from op_test_base.operators.facts import Names


class Behaviour(Enum):
    NAN_TO_LOWER_BOUND = auto()
    NAN_TO_UPPER_BOUND = auto()
    ADDS_IN_HALF_PRECISION = auto()


@dataclass(frozen=True)
class Reading:
    """The documentation is silent, so the GPU's result is right too."""

    kernels: Names
    behaviour: Behaviour
    source: str

    def sentence(self, follows_gpu: bool) -> str:
        gpu, otherwise = _SENTENCES[self.behaviour]
        return f"follows Paddle's GPU: {gpu}" if follows_gpu else otherwise


@dataclass(frozen=True)
class Calls:
    """Those of these operators for which one of the conditions holds."""

    operators: Names
    when: tuple[tuple[str, ...], ...]
    what: str
    source: str


_KEEPS_NAN = "follows Paddle's CPU: NaN stays NaN"
_SENTENCES = {
    Behaviour.NAN_TO_LOWER_BOUND: ("NaN becomes the lower bound", _KEEPS_NAN),
    Behaviour.NAN_TO_UPPER_BOUND: ("NaN becomes the upper bound", _KEEPS_NAN),
    Behaviour.ADDS_IN_HALF_PRECISION: (
        "repeated indices add up in half precision, in any order, so long sums lose digits or stop growing",
        "is more exact than Paddle's GPU: repeated indices add up in a wider type than half precision",
    ),
}

READINGS = (
    Reading(Names("relu6"), Behaviour.NAN_TO_UPPER_BOUND, "funcs/activation_functor.h"),
    Reading(Names("hardtanh hardsigmoid"), Behaviour.NAN_TO_LOWER_BOUND, "funcs/activation_functor.h"),
    *(
        Reading(Names(kernels), Behaviour.ADDS_IN_HALF_PRECISION, source)
        for kernels, source in {
            "scatter scatter_nd_add gather_nd_grad": "funcs/scatter.cu.h",
            "gather_grad": "funcs/gather.cu.h",
            "put_along_axis take_along_axis_grad": "funcs/gather_scatter_functor.cu",
            "index_add": "gpu/index_add_kernel.cu",
            "index_put": "gpu/index_put_kernel.cu",
            "index_select_grad": "gpu/index_select_grad_kernel.cu",
            "index_sample_grad": "gpu/index_sample_grad_kernel.cu",
            "embedding_grad": "gpu/embedding_grad_kernel.cu",
            "embedding_with_scaled_gradient_grad": "gpu/embedding_with_scaled_gradient_grad_kernel.cu",
            "lookup_table_grad": "gpu/lookup_table_grad_kernel.cu",
        }.items()
    ),
)

# A launch has at most 65,535 blocks along its second and third axes, and 48 KiB of shared memory.
_FLASH = "flash_fwd_launch_template.h, in PaddlePaddle/flash-attention"
_ROTARY = Names("fused_rotary_position_embedding")

# The GPU cannot make these calls, so a device may refuse them with an error.
REFUSALS = (
    Calls(
        Names("flash_attn"),
        (("q.shape[0] > 65535",), ("q.shape[2] > 65535",)),
        "more than 65,535 sequences or heads",
        _FLASH,
    ),
    Calls(
        Names("flash_attn_unpadded"),
        (("cu_seqlens_q.size > 65536",), ("q.shape[1] > 65535",)),
        "more than 65,535 sequences or heads",
        _FLASH,
    ),
    Calls(
        _ROTARY,
        (("time_major == false", "q.shape[0] > 65535"), ("time_major == true", "q.shape[1] > 65535")),
        "more than 65,535 sequences",
        "fusion/gpu/fused_rope_kernel.cu",
    ),
    Calls(_ROTARY, (("q.shape[3] > 6144",),), "a head size over 6,144", "fusion/gpu/fused_rope_kernel.cu"),
    Calls(
        Names("block_multihead_attention"),
        (tuple(f"key_cache.shape[3] != {size}" for size in (32, 64, 96, 128)),),
        "a head size other than 32, 64, 96 or 128",
        "fusion/gpu/block_attn.h",
    ),
    Calls(
        Names("blha_get_max_len"),
        (("seq_lens_encoder.dtype == int64",),),
        "lengths in int64",
        "fusion/gpu/blha_get_max_len.cu",
    ),
)

# The documentation speaks against the GPU. A device that does the same fails, and is told where to look.
DEFECTS = (
    Calls(
        Names("a?max a?min"),
        (("nonfinite", "x.dtype == float32"), ("nonfinite", "x.dtype == float64")),
        "it starts from a finite number, and returns that for the maximum of -inf or the minimum of inf",
        "primitive/functor_primitives.h",
    ),
    Calls(
        Names("weight_quantize"),
        (("group_size > 0",),),
        "it ignores group_size, and writes only one scale for each column",
        "gpu/weight_quantize_kernel.cu",
    ),
)
