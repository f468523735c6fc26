"""The table of operator facts. Ask `"dropout" in facts.RANDOM`; a name has no `_` of an in-place form."""

from __future__ import annotations

import re


class Names:
    """Names of operators or kernels. Each word is a regular expression."""

    def __init__(self, words: str) -> None:
        self._pattern = re.compile("|".join(words.split()))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._pattern.fullmatch(name))


# What is right

RANDOM = Names(
    r"""uniform\w* gaussian\w* truncated_gaussian_random rand(int|perm|om) bernoulli binomial multinomial
    poisson exponential dirichlet standard_gamma gumbel_softmax top_p_sampling shuffle_batch
    class_center_sample \w+_sample_neighbors graph_khop_sampler nce"""
)
RANDOM_IN_TRAINING = Names("dropout rrelu")
# Given the result that was drawn, their gradient is certain.
GRADIENT_FOLLOWS_RESULT = Names(r"gumbel_softmax \w+_inplace poisson exponential random")
# Paddle's own code calls them on some devices and not on others.
CHOSEN_BY_DEVICE = Names(r"cast npu_identity memcpy\w*")
ADAM = Names("adamw?")
# They work on the host, on any device.
SAVES_AND_LOADS = Names(r"(save|load)(_\w+)?")
# They talk to the other ranks, through a communicator that is made for one kind of device.
COLLECTIVES = Names(
    r"""all_(gather|reduce|to_all) barrier broadcast reduce reduce_scatter mp_allreduce_sum global_\w+
    c_(concat|scatter|softmax_with_cross_entropy) p_(send|recv) partial_(send|recv|allgather)"""
)
# They only take memory.
WRITES_NOTHING = Names("empty(_like)?")
# The position of the tensor that an operator in place overwrites, where that is not the first.
OVERWRITTEN = {"assign_out": 1}
# The axes that their result lacks are those that they sum over.
SUMS_OVER_AXES = Names(r"(nan)?sum mean logsumexp \w+_norm dot mv bmm addmm matmul einsum")
# Of equal elements, any may come first.
SORTING = Names("argsort topk kthvalue mode")
# They have one right result for an input without elements, such as 0 for a sum.
DEFINED_ON_EMPTY = Names(r"sum mean\w* prod any all matmul bmm dot \w*norm concat numel shape\w*")
# The time of Paddle's CPU kernel grows with the square of an axis, so it gives no opinion on a long one.
SLOW_ON_THE_CPU = Names("log_softmax(_grad)? a?(max|min)_grad")
# The outputs that have no single right value.
FREE_OUTPUTS = {
    # Each back end fills these in its own way, for its own gradient kernel.
    "batch_norm": (3, 4, 5),
    "sync_batch_norm": (3, 4, 5),
    "rnn": (1,),
    "dropout": (1,),
    # The vectors of a decomposition may have either sign.
    "svd": (0, 2),
    "eigh": (1,),
    "eigvalsh": (1,),
}
# All that they return after the first tensor is a cache for the gradient kernel.
RETURNS_A_CACHE = Names("einsum")
# The operators of a model that are not replayed, by the reason.
NOT_REPLAYED = {
    "it reads or writes outside its tensors": Names(
        r"""(save|load)(_combine)? read_file print assert check_numerics accuracy_check pyramid_hash
        run_program get_core_ops\w+ \w+_check_model_nan_inf data feed fetch\w* ap_\w+"""
    ),
    "it needs the other ranks": Names(
        r"""c_\w+ all_\w+ p_(send|recv)\w* partial_(send|recv|allgather) (send|recv)_v2 barrier broadcast
        reduce reduce_scatter global_\w+ mp_allreduce\w* dist_concat sync_\w+ comm_\w+ dgc\w*"""
    ),
    "its result has no defined values": Names("empty(_like)? coalesce_tensor"),
    "it has no single right result": Names("qr eig eigvals"),
    "it reinterprets bytes, which a wider reference cannot": Names("view_dtype"),
    "its tensors are not dense": Names(r"sparse_\w+ strings_\w+"),
}

# Names

# What the names of an operator's kernels may add to its own.
KERNEL_ENDINGS = re.compile(r"(_(grad|double|triple|raw|infer|sr|with_xshape))+$")
OPERATOR_OF_KERNEL = {"determinant": "det", "hard_shrink": "hardshrink", "grad_add": "add"}


def operator_of(kernel: str) -> str:
    name = KERNEL_ENDINGS.sub("", kernel)
    return OPERATOR_OF_KERNEL.get(name, name)


# Dtypes

# Their dtype attribute says what they do, and so does not follow their operands to a wider dtype.
CONVERTS_DTYPE = Names("cast view_dtype")
# Whatever the dtype of their first operand, their parameters and statistics stay in float32.
FLOAT32_PARAMETERS = Names("batch_norm sync_batch_norm instance_norm layer_norm")
LOSS_SCALING = Names("check_finite_and_unscale update_loss_scaling")
AMP_NEVER_CASTS = Names("cast assign contiguous set_value slice")
AMP_CASTS_ONLY_FIRST = Names("batch_norm sync_batch_norm layer_norm weight_only_linear")
# They do no arithmetic, and the CPU has them for half precision. Widening would cut a view from its buffer.
NO_ARITHMETIC = Names(
    """as_strided cast assign contiguous set_value slice reshape squeeze unsqueeze flatten full full_like
    fill assign_out"""
)

# Kernels that Paddle launches by itself

# Around every program.
PLUMBING = Names(r"data feed fetch(_v2)? shadow_\w+ memcpy\w* full_int_array shape(64)?")
# On the way to an operator's own kernel.
PREPARES_OPERANDS = Names("cast full full_like")
# Between the nodes of a backward pass.
ADDS_GRADIENTS = "add"
SUMS_GRADIENTS = Names(f"{ADDS_GRADIENTS} contiguous")
# For the root of a backward pass, an output that nothing has used, and a gradient that is cleared.
FILLS_A_GRADIENT = "full"
FILLS_GRADIENTS = Names(f"{FILLS_A_GRADIENT} full_like assign")
PRECEDES_A_GRADIENT = Names(f"{ADDS_GRADIENTS} contiguous {FILLS_A_GRADIENT} full_like")
# In a program, these make a tensor of an attribute, and a list of such tensors.
HOLDS_AN_ATTRIBUTE, JOINS_AN_ATTRIBUTE = Names("full full_int_array"), Names("combine stack")
# Their result holds the values of their first operand, and no others.
KEEPS_VALUES = Names("assign cast expand expand_as flatten reshape squeeze tile transpose unsqueeze")
FILLS, ADDS = Names("full full_like"), "add"  # a program broadcasts by adding zeros
PROMOTES = "cast"
MAKES_VIEWS, GATHERS_VIEWS, WRITES_INTO_VIEWS = "as_strided", "contiguous", "strided_copy"
TO_HOST, TO_DEVICE = "memcpy_d2h", "memcpy_h2d"
# Paddle never runs them on another device than their tensor's.
VIEW_HELPERS = Names(f"{MAKES_VIEWS} {GATHERS_VIEWS} {WRITES_INTO_VIEWS}")
# They carry a call's tensors to its kernel and back.
CARRIERS = Names(f"{MAKES_VIEWS} {GATHERS_VIEWS} {WRITES_INTO_VIEWS} {TO_HOST}")
# Without views, square brackets become gather_nd and index_put.
CHOSEN_ONLY_WITH_VIEWS = Names(r"index_elementwise_\w*")
# For the gradient of a partial view, Paddle fills a tensor with zeros and copies into it.
FILLS_AROUND_VIEWS = "fill"
PARTIAL_VIEW_GRADIENTS = Names(r"\w*(slice|select\w*|strided|diagonal|unfold|real|imag)_grad\w*")

# What the suite gains by each, the most first. All but the first two can fall back to the CPU.
HELPERS = {
    GATHERS_VIEWS: "Calls on strided views, and a model's transposes and slices in dygraph.",
    WRITES_INTO_VIEWS: "Updates of a strided view, and the gradients of slices in dygraph.",
    "assign": "Gradients of operators in place, and copies of upstream gradients, without the host.",
    "full": "Constants, and the start of a backward pass, without the host.",
    "full_like": "Gradients of zero, and second gradients, without the host.",
    "cast": "Mixed precision, master weights and operands of two dtypes, without the host.",
    "add": "The tests of the runtime and of collectives, and sums of gradients in dygraph.",
    "add_n": "Sums of gradients in a program. A fallback there may cost a call its static run.",
    "fill": "Clearing gradients between the steps of a model, without the host.",
    TO_HOST: "Fetching from a program, by a kernel of the device.",
    TO_DEVICE: "Feeding a program, by a kernel of the device.",
}

# The least work of a call

# They read only as much of their first input as they return.
SELECTING = Names(
    """embedding c_embedding gather gather_nd index_select index_sample take_along_axis slice strided_slice
    crop diagonal masked_select"""
)
MATRIX_PRODUCTS = Names("matmul bmm mv dot linear_v2 addmm baddbmm")
# Their factors come after the tensor that they add to.
ADDS_TO_A_PRODUCT = Names("addmm baddbmm")
CONVOLUTIONS = Names("conv2d conv3d depthwise_conv2d")
