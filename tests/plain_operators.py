"""The kernels of large models, composed of Paddle's plain CPU operators: a third opinion on their references.

Each function takes the arguments of its test's `api`. Where a reference works on whole arrays, these go one
token or one block at a time.
"""

from op_test_base.capture import compositions

import paddle
import paddle.nn.functional as F


def attention(query, key, value, mask=None, causal=False, scale=None, left=-1, right=-1, softcap=0):
    heads, ahead = [], key.shape[-3] - query.shape[-3]
    for head, own in enumerate(query.unbind(-2)):
        shared = head * key.shape[-2] // query.shape[-2]
        scores = paddle.matmul(own, key[..., shared, :], transpose_y=True) * (scale or own.shape[-1] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        seen = paddle.ones(scores.shape[-2:], "float64")
        seen = seen.tril(ahead + (0 if causal else right)) if causal or right >= 0 else seen
        seen = seen.triu(ahead - left) if left >= 0 else seen
        scores = scores + seen.log() + (0 if mask is None else mask[:, head % mask.shape[1]])
        heads.append(F.softmax(scores) @ value[..., shared, :])
    return paddle.stack(heads, -2)


def flashmask(query, key, value, bounds, causal, scale=None):
    query = query * (scale * query.shape[-1] ** 0.5) if scale else query
    return compositions.flashmask_attention(query, key, value, bounds, None, 0.0, causal)[0]


def qkvpacked(qkv, mask=None, causal=False, scale=None):
    *queries, key, value = qkv.unbind(-3)
    return attention(paddle.concat(queries, -2), key, value, mask, causal, scale)


def varlen_qkvpacked(qkv, starts, rows, longest, is_padded, scale, causal):
    if is_padded:
        qkv = paddle.concat([qkv[at * longest :][:count] for at, count in enumerate(starts.diff().tolist())])
    return compositions.flash_attn_varlen_qkvpacked(
        qkv, starts, starts, None, None, longest, longest, scale, 0.0, causal, False, False, "", False
    )[0]


def varlen(query, key, value, query_starts, key_starts, longest, **attributes):
    sides = (query, query_starts), (key, key_starts), (value, key_starts)
    parts = zip(*(each.split(starts.diff().tolist()) for each, starts in sides))
    return paddle.concat([attention(*part, **attributes) for part in parts])


def reduced_scores(query, key):
    key = key.repeat_interleave(query.shape[2] // key.shape[2], 2)
    scores = paddle.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
    return F.softmax(scores).sum(2, keepdim=True)


def multihead_matmul(x, weight, bias, mask, scale, heads):
    parts = (F.linear(x, *pair).reshape([0, 0, heads, -1]) for pair in zip(weight.unbind(1), bias))
    return attention(*parts, mask, scale=scale).flatten(2)


def triangular_softmax(x):
    return F.softmax(x + paddle.ones_like(x).tril().log())


def token_prune(shares, x, mask, new_mask, keep_first, keep_order):
    totals = shares.masked_fill(mask < 0, 0).sum([1, 2])
    totals[:, 0] += 1e9 * keep_first
    kept = totals.topk(new_mask.shape[2])[1]
    kept = kept.sort() if keep_order else kept
    return paddle.stack(list(map(paddle.index_select, x, kept))), kept


def partial_dispatch(x, weights, ids, k, capacity, experts, use_pad, first, end, drops_earliest):
    sources, index, kept = [], paddle.zeros([k, len(x)], "int32"), paddle.zeros_like(weights)
    local_counts = paddle.zeros([experts], "int64")
    for expert in range(first, end):
        queue = (expert == ids.T).nonzero().tolist()
        staying = queue[-capacity:] if drops_earliest else queue[:capacity]
        for choice, token in sorted(staying, key=lambda route: route[1]):
            index[choice, token], kept[token, choice] = len(sources), 1
            sources.append(token)
        sources += [len(x)] * (capacity - len(staying)) * use_pad
        local_counts[expert] = len(queue if use_pad else staying)
    sources = paddle.to_tensor(sources)
    y = paddle.concat([x, paddle.zeros_like(x[:1])]).index_select(sources)
    return y, weights * kept, index, sources, ids.flatten().bincount(minlength=experts), local_counts


def combine_no_weight(x, weights, rows, epsilon):
    return compositions.moe_combine(x, (weights.abs() > epsilon).astype(x.dtype), rows)


def permute(x, ids, shares, counts, alignment, gathers, returns_experts):
    rows, parts, of_rows, owners = paddle.full([len(x), len(counts)], -1), [], [], []
    for expert, count in enumerate(counts):
        for token, choice in (ids == expert).nonzero().tolist():
            rows[token, expert] = len(parts)
            parts, of_rows = [*parts, x[token]], [*of_rows, float(shares[token, choice])]
        padding = -count % alignment
        parts, of_rows = parts + [x[0] * 0] * padding, of_rows + [0] * padding
        owners += [expert] * count + [-1] * padding
    optional = [paddle.stack(parts)] * gathers + [paddle.to_tensor(owners)] * returns_experts
    return paddle.to_tensor(of_rows, "float64"), rows, *optional


def unpermute(y, rows, ids, shares, in_float32, is_weighted):
    y, rows = y * shares.unsqueeze(1) if is_weighted else y, rows.astype("int64") + 1
    sums = F.embedding(rows, paddle.concat([y[:1] * 0, y])).sum(1)
    by_expert = F.pad(F.pad(shares, [1, 0])[rows], [0, 0, 1, 0])
    return sums, by_expert.take_along_axis(ids + 1, 1)


def ranks_and_local_experts(counts, listed, local_experts):
    experts = paddle.searchsorted(counts.cumsum(), paddle.arange(sum(listed)), right=True)
    return experts // local_experts, experts % local_experts


def expand_modality(ids, per_modality, group_size, modality, is_grouped):
    ids = paddle.stack([column + at * group_size * is_grouped for at, column in enumerate(ids.unbind(1))], 1)
    if not per_modality:
        return ids
    return (
        paddle.arange((int(ids.max()) + 1) * 2 * per_modality)
        .reshape([-1, 2, per_modality])[:, modality]
        .flatten()[ids]
    )


def int_bincount(x, low, high, dtype):
    return (x.reshape([-1, 1]) == paddle.arange(low, high, dtype=x.dtype)).sum(0)


def random_routing(draws, weights, ids):
    return ids.masked_fill((weights * 2 < draws.unsqueeze(1)) & paddle.to_tensor([False, True]), -1)


def batched_gemm(lhs, rhs, counts, trans_lhs, trans_rhs):
    experts = paddle.searchsorted(paddle.to_tensor(counts).cumsum(), paddle.arange(len(lhs)), right=True)
    if trans_lhs:
        totals = paddle.zeros([len(counts), lhs.shape[1], rhs.shape[1]], lhs.dtype)
        return totals.index_add(experts, 0, lhs.unsqueeze(2) * rhs.unsqueeze(1))
    return paddle.matmul(lhs.unsqueeze(1), rhs[experts], transpose_y=trans_rhs).squeeze(1)


def embedding_grad_add_to(ids, total, upstream):
    total.stop_gradient = False
    return total + paddle.grad(F.embedding(ids, total), total, upstream)[0]


def swiglu_weighted_bwd(x, upstream, shares):
    x.stop_gradient = shares.stop_gradient = False
    gate, value = x.chunk(2, -1)
    out = F.silu(gate) * value * shares
    return *paddle.grad(out, [x, shares], upstream), out


def cross_entropy_bwd(labels, shares, upstream):
    logits = shares.log()
    logits.stop_gradient = False
    return paddle.grad(F.cross_entropy(logits, labels.astype("int64"), reduction="none"), logits, upstream)


def quantised(x, height, least=0, by_powers_of_two=False):
    """In float32, with the largest values from a pooling, and Paddle's own rounding to float8."""
    x = x.astype("float32")
    largest = F.max_pool2d(x.abs()[None, None], [height, 128])[0, 0].clip(min=least)
    factors = 448 / largest.masked_fill(largest == 0, 448)
    if by_powers_of_two:
        factors = (factors.view("int32") & paddle.to_tensor(0x7F800000, "int32")).view("float32")
    stretched = x * factors.repeat_interleave(height, 0).repeat_interleave(128, 1)
    return stretched.astype("float8_e4m3fn").astype("float32"), 1 / factors


def quant_blockwise(x, least, height, forms, transposes_scales, by_powers_of_two, packs):
    results = []
    for form in forms:
        codes, scales = quantised(x if form == "plain" else x.T, height, least, by_powers_of_two)
        if packs:
            exponents = (scales.view("int32") // 2**23).repeat_interleave(height, 0)
            scales = exponents.astype("uint8").view("int32")
        results += [codes, scales.T if transposes_scales else scales]
    return results


def stack_transpose_quant(matrices):
    return [paddle.concat([each.T for each in part]) for part in zip(*(quantised(x, 128) for x in matrices))]


def split_quant(x, counts, by_powers_of_two):
    codes, scales = quantised(x.T, 1, 0, by_powers_of_two)
    counts = list(filter(None, counts))
    return list(zip(codes.split(counts, 1), scales.T.split([count // 128 for count in counts])))


def wlch_split_quant(x, *others):
    return split_quant(paddle.concat([expert.flatten(0, 1) for expert in x.unbind(1)]), *others)


def llm_int8_linear(x, weight, bias, scales, threshold):
    """It quantises, where the reference trusts that its samples lose nothing."""
    is_outlier = (x.abs() > threshold).flatten(0, -2).any(0)
    step = x.abs().masked_fill(x.abs() > threshold, 0).max(-1, keepdim=True) / 127
    x = paddle.where(is_outlier.expand(x.shape), x, (x / step).round() * step)
    return F.linear(x, weight.astype("float64").T * scales, bias)


def quant_linear(x, weight, bias, scale_in, scale_weights, quant_max_bound, quant_min_bound, **attributes):
    step = 1 / (scale_in * quant_max_bound)
    levels = (x.flatten(attributes["in_num_col_dims"]) * (scale_in * quant_max_bound)).clip(
        quant_min_bound, quant_max_bound
    )
    levels = (levels * (1 + 1e-9 * attributes["quant_round_type"])).round()
    steps = 1 / (paddle.to_tensor(scale_weights, "float64") * quant_max_bound)
    out = F.linear(levels * step, weight.astype("float64") * steps, bias)
    return F.relu(out) if attributes["activation_type"] else out


def dropout_layer_norm(x, residual, bias, scale, shift, rate, epsilon, training, mode):
    sums = F.dropout(x if bias is None else x + bias, rate, training=training, mode=mode) + residual
    return F.layer_norm(sums, x.shape[-1:], scale, shift, epsilon)


def add_group_norm_silu(x, residual, scale, shift, epsilon, groups, activation):
    sums = x if residual is None else x + residual
    y = F.group_norm(sums.moveaxis(-1, 1).flatten(2), groups, epsilon, scale, shift, "NCL")
    y = y.moveaxis(1, -1).reshape(x.shape)
    return [F.silu(y) if activation else y] + [sums] * (residual is not None)


def skip_layernorm(x, y, scale, shift, epsilon):
    return F.layer_norm(x + y, x.shape[-1:], scale, shift, epsilon)


def embeddings_layernorm(ids, tables, shift, scale, epsilon):
    sums = paddle.add_n(list(map(F.embedding, ids, tables))).squeeze(2)
    return F.layer_norm(sums, sums.shape[-1:], scale, shift, epsilon)
