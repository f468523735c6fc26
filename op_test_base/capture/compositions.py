"""Fused operators that Paddle's CPU lacks, composed of plain ones, so that a model with them has a reference.

Each takes its operator's arguments and gives its results, with None for one that is a device's own affair.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from op_test_base.backend import cpu

import paddle
from paddle import Tensor

_LONG_AXIS, _CLIPPED_BELOW = 2048, -64


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype in (paddle.float32, paddle.float64) else x.astype("float32")


def fused_rms_norm_ext(x: Tensor, scale: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    x = _wide(x)
    inverse = paddle.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    return (x * inverse * _wide(scale)).astype(scale.dtype), inverse.detach().flatten()


def _attention(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor, scale: float) -> Tensor:
    """Of [batch, tokens, heads, head size]. A query from which all keys are hidden has the result 0."""
    key, value = (each.repeat_interleave(query.shape[2] // each.shape[2], 2) for each in (key, value))
    scores = query.transpose([0, 2, 1, 3]) @ key.transpose([0, 2, 3, 1]) * scale
    shares = paddle.nn.functional.softmax(scores.masked_fill(hidden, -1e30)).masked_fill(hidden, 0)
    return (shares @ value.transpose([0, 2, 1, 3])).transpose([0, 2, 1, 3]).contiguous()


def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    seed: Any,
    dropout: float,
    causal: bool,
    *_: Any,
) -> tuple[Tensor, None, None, None]:
    if dropout or (causal and query.shape[1] != key.shape[1]):
        raise NotImplementedError("with dropout, or a causal mask of unequal lengths, it has no one result")
    rows = paddle.arange(query.shape[1], dtype="int32").unsqueeze(1)
    first, *others = bounds.repeat_interleave(query.shape[2] // bounds.shape[1], 1).unsqueeze(2).unbind(-1)
    hidden = rows >= first
    if len(others) == 1 and not causal:
        hidden = hidden | (rows < others[0])
    elif others:
        hidden = hidden & (rows < others[0])
    if len(others) == 3:
        hidden = hidden | ((rows >= others[1]) & (rows < others[2]))
    if causal:
        hidden = hidden | (rows < rows.T)
    out = _attention(_wide(query), _wide(key), _wide(value), hidden, query.shape[-1] ** -0.5)
    return out.astype(query.dtype), None, None, None


def flash_attn_varlen_qkvpacked(*arguments: Any) -> tuple[Tensor, None]:
    qkv, starts, key_starts, _, mask, _, _, scale, dropout, causal, *_, is_padded = arguments
    if dropout or is_padded or mask is not None or starts.tolist() != key_starts.tolist():
        raise NotImplementedError("it is composed only for sequences that lie end to end and see themselves")
    rows = paddle.arange(len(qkv), dtype=starts.dtype).unsqueeze(1)
    sequences = paddle.searchsorted(starts, rows, right=True)
    hidden = (sequences != sequences.T) | (rows < rows.T) if causal else sequences != sequences.T
    *queries, key, value = _wide(qkv).unsqueeze(0).unbind(2)
    return _attention(paddle.concat(queries, 2), key, value, hidden, scale)[0].astype(qkv.dtype), None


def moe_gate_dispatch(
    x: Tensor, gates: Tensor, bias: Tensor | None, k: int, capacity: int, use_pad: bool
) -> tuple[Tensor, ...]:
    (tokens, width), experts = x.shape, gates.shape[1]
    scores = gates if bias is None else gates + bias
    ids = paddle.argsort(scores.detach(), descending=True, stable=True)[:, :k].contiguous()
    # With padding, all first choices queue before any second one.
    queued = paddle.nn.functional.one_hot((ids.T if use_pad else ids).flatten(), experts).astype("int64")
    places, counts = (queued.cumsum(0) * queued).sum(1) - 1, queued.sum(0)
    places = places.reshape([k, tokens]).T if use_pad else places.reshape([tokens, k])
    starts = paddle.arange(experts) * capacity if use_pad else counts.cumsum() - counts
    is_kept, total = (places < capacity).astype("int64"), experts * capacity if use_pad else tokens * k
    rows = (starts[ids] + places) * is_kept
    targets = (rows + total * (1 - is_kept)).flatten()  # a spare row takes the routes that are dropped
    copies = _wide(x).repeat_interleave(k, 0)
    y = paddle.zeros([total + 1, width], copies.dtype).index_add(targets, 0, copies)[:total].clone()
    weights = gates.take_along_axis(ids, 1) * is_kept.astype(gates.dtype)
    return y.astype(x.dtype), weights, rows.T.astype("int32"), counts.cumsum(), ids.astype("int32")


def moe_gate_dispatch_permute(
    x: Tensor, gates: Tensor, bias: Tensor | None, k: int, capacity: int, ranks: int
) -> tuple[Tensor, ...]:
    y, *others = moe_gate_dispatch(_wide(x), gates, bias, k, capacity, True)
    by_rank = [part.reshape([-1, capacity, x.shape[1]]) for part in y.chunk(ranks)]
    return paddle.stack(by_rank, 1).astype(x.dtype), *others


def moe_combine(x: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
    used = rows.numpy()[_wide(weights.detach()).numpy() != 0].tolist()
    if not x.stop_gradient and len(set(used)) < len(used):
        raise ValueError("two routes share a row, whose gradient a kernel may take from either")
    picked = _wide(x).index_select(rows.flatten()).reshape([*rows.shape, x.shape[1]])
    return (picked * _wide(weights).unsqueeze(-1)).sum(1).astype(x.dtype)


def cal_aux_loss(
    gates: Tensor,
    counts: Tensor,
    is_token: Tensor | None,
    is_dispatched: Tensor | None,
    experts: int,
    use_group: bool,
    k: int,
    least: float,
) -> tuple[Tensor, ...]:
    shares = _wide(gates)
    length, factor = shares.shape[0] * shares.shape[1] / experts, experts / (k if use_group else 1)
    if is_token is not None:
        length = float(_wide(is_token).sum())
    if is_dispatched is not None:
        if is_token is not None and len(is_dispatched) != len(gates):
            factor *= float(is_dispatched.sum()) / max(length, least)
        length = float(is_dispatched.sum())
    length = max(length, least)
    loads = counts.reshape([-1, gates.shape[1]]).sum(0).astype(shares.dtype) / length
    loss = (shares.sum(0) * loads).sum() * (factor / length)
    return tuple(each.astype(gates.dtype) for each in (loss, paddle.full([], length, shares.dtype), loads))


def _log_softmax(native: Callable[..., Tensor], x: Tensor, axis: int = -1) -> Tensor:
    """The time of the CPU's kernel grows with the square of the axis. Where it clips, only it is the same."""
    if x.ndim and x.size and x.shape[axis] > _LONG_AXIS:
        shifted = x - x.detach().max(axis, keepdim=True)
        if float(shifted.detach().min()) > _CLIPPED_BELOW:
            return shifted - shifted.exp().sum(axis, keepdim=True).log()
    return native(x, axis)


_COMPOSITIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each  # type: ignore[attr-defined, misc]
    for each in (
        fused_rms_norm_ext,
        flashmask_attention,
        flash_attn_varlen_qkvpacked,
        moe_gate_dispatch,
        moe_gate_dispatch_permute,
        moe_combine,
        cal_aux_loss,
    )
}


def of(op: str) -> Callable[..., Any] | None:
    """None where Paddle's CPU has a kernel, or the operator is not composed here."""
    return _COMPOSITIONS[op] if op in _COMPOSITIONS and not cpu().has(op) else None


def as_reference(op: str, native: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_log_softmax, native) if op == "log_softmax" else of(op) or native
