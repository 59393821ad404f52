"""Attention kernels. Unless a target asks for more, they grow by whole heads, so that the scale stays."""

from growkit.couple.call import Call, Unsupported, give_role
from growkit.couple.holds import HEAD_SIZE, POSITION, Cause
from growkit.couple.layout import Layout, fixed, hold, is_held, resolve
from growkit.couple.rules.table import rule
from growkit.couple.unify import divide
from growkit.couple.values import Flow, Heads, Mix, Mixing, Port, Role, Value


@rule("scaled_dot_product_attention")
def attention(call: Call) -> Value:
    query, key, value = call.arg(0, "query"), call.arg(1, "key"), call.arg(2, "value")
    mask = call.arg(3, "attn_mask")
    head_size, heads = call.unify(query.axes[-1], key.axes[-1]), call.coupling.heads
    if heads is Heads.WHOLE:
        hold(head_size, HEAD_SIZE)
    hold(call.unify(key.axes[-2], value.axes[-2]), POSITION)
    shared = call.broadcast(key.axes[:-2], value.axes[:-2])
    may_group = (
        heads is Heads.UNGROUPED and query.ndim == 4 and resolve(shared[-1]) is not resolve(query.axes[-3])
    )
    if may_group or (call.arg(7, "enable_gqa") and shared[-1].size != query.shape[-3]):
        groups, queries_per_group = divide(query.axes[-3], shared[-1].size, call.clash)
        call.unify(shared[-1], groups)
        if heads is Heads.WHOLE:
            hold(queries_per_group, HEAD_SIZE)
        shared[-1] = query.axes[-3]
    scores = [*call.broadcast(query.axes[:-2], shared), query.axes[-2], key.axes[-2]]
    if mask is not None:
        give_role(mask, Role.SHIFT)
        scores = call.broadcast(scores, mask.axes)
    products = _scores(call, scores, query, key, head_size)
    gates = [products, *([mask] if mask else [])]
    return call.value([*scores[:-1], value.axes[-1]], Flow([[value]], gates))


def _scores(call: Call, axes: list[Layout], query: Value, key: Value, head_size: Layout) -> Value:
    """The products of queries and keys, summed over the size of a head."""
    products = call.coupling.kernel_scores[call.node] = call.value(axes, Flow([[query, key]]))
    call.coupling.scores.append((products, call.where))
    if not is_held(head_size):
        ports = [Port(query, query.ndim - 1), Port(key, key.ndim - 1)]
        call.coupling.mixes.append(Mix(Mixing.SUM, head_size, ports, products, call.where))
    return products


def _projections(call: Call, width: Layout) -> list[Value]:
    """The projected query, key and value of nn.MultiheadAttention, with fused or separate weights."""
    fused, bias = call.args[5], call.args[6]
    for stacked in (fused, bias):
        if stacked is not None:
            thirds, third = call.divide(stacked.axes[0], 3)
            hold(thirds, POSITION)
            call.unify(width, third)
    give_role(bias, Role.SHIFT)
    projected: list[Value] = []
    for x, name in zip(call.args[:3], "qkv", strict=True):
        if fused and projected and x is call.args[0] and call.coupling.heads is not Heads.WHOLE:
            projected.append(projected[0])  # One weight on one input: a factor on it scales all three.
            continue
        weight = fused or call.kwargs[f"{name}_proj_weight"]
        if fused is None:
            call.unify(width, weight.axes[0])
        result = call.linear(x, weight, None)
        projected.append(call.value([*x.axes[:-1], width], Flow([[result], *([[bias]] if bias else [])])))
    return projected


@rule("multi_head_attention_forward")
def multi_head_attention(call: Call) -> list[Value]:
    if call.kwargs.get("static_k") or call.kwargs.get("static_v"):
        raise Unsupported
    query, out_weight, out_bias = call.args[0], call.args[11], call.args[12]
    # The module has one embed_dim for its input, its heads and its output.
    width = call.unify(query.axes[-1], *out_weight.axes)
    call.require_size(width, call.args[3])
    heads, head_size = call.divide(width, call.args[4])
    if call.coupling.heads is Heads.WHOLE:
        hold(head_size, HEAD_SIZE)
    extra_tokens = [token for token in call.args[7:9] if token is not None]
    for token in extra_tokens:
        give_role(token, Role.TABLE)
        call.unify(width, token.axes[-1])
        call.positions(token.axes[:-1], ())
    for x in call.args[:3]:
        call.positions(x.axes[:-1], ())
    for name in ("key_padding_mask", "attn_mask"):
        mask = call.kwargs.get(name)
        call.positions(mask.axes if mask else (), ())
        if name == "attn_mask" and mask is not None and mask.ndim == 3:
            hold(heads, call.because(Cause.FIXED_SIZE, "is given a mask for each head"))
    q, k, v = _projections(call, width)
    gates = [q, k] if is_held(head_size) else [_scores(call, [heads], q, k, head_size)]
    attended = call.value(
        q.axes, Flow([[v], *([token] for token in extra_tokens[1:])], gates + extra_tokens[:1])
    )
    results = [call.linear(attended, out_weight, out_bias)]
    for weights in call.results[1:]:
        if weights.users:
            hold(
                heads, call.because(Cause.NO_FILL, "returns attention weights, which new heads would change")
            )
        results.append(call.value([fixed(size) for size in weights.meta["shape"]], Flow([[1]])))
    return results
