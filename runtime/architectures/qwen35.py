"""Qwen3.5's text model: three blocks with the gated delta rule to each one with gated attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rowloom.runtime.nn.attention import attend
from rowloom.runtime.nn.functional import swiglu
from rowloom.runtime.nn.graph import Value, apply
from rowloom.runtime.nn.hyperparameters import Hyperparameters
from rowloom.runtime.nn.layer import Layer
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.recurrent import DeltaHeads, delta_rule, short_convolution
from rowloom.runtime.nn.rope import Pairing, Rope

FeedForward = Callable[[Layer, Value], Value]


def describe(net: Network, feed_forward: FeedForward = Layer.feed_forward) -> Value:
    sizes = net.sizes
    rope = net.rope(Pairing.HALVES)
    _check_sections(sizes, rope)
    recurrent = sizes.pattern("full_attention_interval", period=4)
    if sizes.raw("attention.recurrent_layers") is not None:
        recurrent = [bool(flag) for flag in sizes.by_layer("attention.recurrent_layers", 1, minimum=0)]
    depth = sizes.layers - sizes.count("nextn_predict_layers", sizes.layers - 1, default=0, minimum=0)

    def block(layer: Layer, x: Value) -> Value:
        h, is_recurrent = layer.norm("attn_norm", x), layer.index < depth and recurrent[layer.index]
        x = x + (_delta_net(layer, h) if is_recurrent else _gated_attention(layer, h, rope))
        return x + feed_forward(layer, layer.norm("post_attention_norm", x))

    x = embedded = net.embed()
    for layer in net.layers()[:depth]:
        x = block(layer, x)
    hidden = net.norm("output_norm", x)
    logits = net.logits(hidden)

    # The last blocks predict further tokens. Some files count them and leave out their tensors.
    for layer in net.layers()[depth:]:
        is_head = layer.index == depth and layer.has("nextn.eh_proj")
        if is_head:
            # The head needs this. Without it, the last layer would take other kernels and give other bits.
            net.graph.for_every_token.add(x.buffer)
        if is_head and net.wants_head:
            net.add_prediction_head(layer, embedded, hidden, partial(block, layer))
        else:
            net.weights.ignore_all(layer.prefix)
    return logits


def _delta_net(layer: Layer, x: Value) -> Value:
    heads = DeltaHeads.read(layer.sizes)
    keys, values, gates = heads.key_count * heads.size, heads.value_count * heads.size, heads.value_count
    qkv, gate = _pair(layer, x, "attn_qkv_gate", attn_qkv=2 * keys + values, attn_gate=values)
    beta, alpha = _pair(layer, x, "ssm_beta_alpha", ssm_beta=gates, ssm_alpha=gates)

    q, k, v = short_convolution(layer, "ssm_conv1d", qkv, "ssm.conv_kernel", silu=True).split(
        keys, keys, values
    )
    rates = layer.graph.constant(layer.weights.vector(f"{layer.prefix}ssm_a", gates))
    log_decay = apply("log_decay", alpha, layer.vector("ssm_dt", gates, suffix="bias"), rates)
    y = delta_rule(heads, q, k, v, log_decay, apply("sigmoid", beta), layer.sizes.epsilon)
    return layer.linear(
        "ssm_out", swiglu(gate, layer.norm("ssm_norm", y.grouped(heads.size)).flat()), x.width
    )


def _pair(layer: Layer, x: Value, stacked: str, **rows: int) -> list[Value]:
    """Two products, from one stacked matrix or from a matrix each."""
    if layer.has(stacked):
        return layer.linears(stacked, x, list(rows.values()))
    return [layer.linear(name, x, count) for name, count in rows.items()]


def _gated_attention(layer: Layer, x: Value, rope: Rope) -> Value:
    heads = layer.heads
    q_and_gate, k, v = layer.qkv(x, replace(heads, count=2 * heads.count))
    q, gate = q_and_gate.grouped(2 * heads.size).split(heads.size, heads.size)
    attended = attend(layer, heads, q, k, v, rope, head_norms=True)
    return layer.linear("attn_output", apply("sigmoid_gate", gate, attended), x.width)


def _check_sections(sizes: Hyperparameters, rope: Rope) -> None:
    """RoPE's pairs take turns among an image's three axes, on all of which text has the same position.

    That makes it plain RoPE, unless the sections leave a pair with none of these axes.
    """
    key = "rope.dimension_sections"
    sections = sizes.raw(key)
    sizes.ignore(key)
    if sections is None:
        return
    if not isinstance(sections, list) or len(sections) < 3 or not all(isinstance(n, int) for n in sections):
        raise sizes.unsupported(key)
    sectors = range(min(len(rope.frequencies), sum(sections)))
    if not sectors or any(sector // 3 >= sections[sector % 3] for sector in sectors):
        raise sizes.unsupported(key)
