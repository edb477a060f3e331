"""Operators that carry a state from token to token."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.native.recurrent_state import RecurrentState
from rowloom.runtime.nn.graph import Graph, Value
from rowloom.runtime.nn.hyperparameters import MAX_HEADS, MAX_WIDTH, Hyperparameters
from rowloom.runtime.nn.scope import Scope

# What the kernels take, as rowloom.h says.
MAX_TAPS = 8
MAX_KEY_SIZE = 256
HEAD_SIZE_MULTIPLE = 32


@dataclass(frozen=True)
class DeltaHeads:
    """The shape of a layer's delta rule. Value head h takes key head h % key_count."""

    key_count: int
    value_count: int
    size: int

    @classmethod
    def read(cls, sizes: Hyperparameters) -> "DeltaHeads":
        """GGUF keeps them under the names of Mamba's sizes."""
        size = sizes.count("ssm.state_size", MAX_WIDTH)
        if size > MAX_KEY_SIZE or size % HEAD_SIZE_MULTIPLE:
            raise sizes.unsupported("ssm.state_size")
        key_count = sizes.count("ssm.group_count", MAX_HEADS)
        value_count = sizes.count("ssm.time_step_rank", MAX_HEADS)
        if value_count % key_count:
            raise sizes.unsupported("ssm.group_count")
        if sizes.count("ssm.inner_size", MAX_WIDTH) != value_count * size:
            raise sizes.unsupported("ssm.inner_size")
        return cls(key_count, value_count, size)


def delta_rule(
    heads: DeltaHeads, q: Value, k: Value, v: Value, log_decay: Value, beta: Value, epsilon: float
) -> Value:
    """The gated delta rule, with an L2 norm on each query and key."""
    logged = k.size + v.size + log_decay.size + beta.size
    return v.graph.call(
        "delta_rule",
        v.size,
        q=q,
        k=k,
        v=v,
        log_decay=log_decay,
        beta=beta,
        key_heads=heads.key_count,
        value_heads=heads.value_count,
        key_size=heads.size,
        value_size=heads.size,
        scale=heads.size**-0.5,
        epsilon=epsilon,
        **_remembered(v.graph, v.size * heads.size, logged),
    )


def short_convolution(layer: Scope, name: str, x: Value, taps_key: str, silu: bool = False) -> Value:
    """The causal convolution of a tensor, whose number of taps is under `taps_key`."""
    taps = layer.sizes.count(taps_key, MAX_WIDTH, minimum=2)
    if taps > MAX_TAPS:
        raise layer.sizes.unsupported(taps_key)
    return causal_convolution(x, layer.array(name, taps, x.size).reshape(x.size, taps).T, silu)


def causal_convolution(x: Value, weights: NDArray[np.float32], silu: bool = False) -> Value:
    """`weights` are [tap, channel], and the last tap takes the token itself."""
    taps = len(weights)
    return x.graph.call(
        "causal_convolution",
        x.size,
        x=x,
        weights=np.ascontiguousarray(weights),
        taps=taps,
        silu=silu,
        **_remembered(x.graph, (taps - 1) * x.size, x.size),
    )


def _remembered(graph: Graph, state_floats: int, logged_floats: int) -> dict[str, int]:
    """The arguments that give an operator its part of each sequence's recurrent memory."""
    layout = graph.recurrent_layout
    state_offset, log_offset = layout.add_operator(state_floats, logged_floats)
    memory = graph.memory(layout, partial(RecurrentState, layout))
    return {"memory": memory, "state_offset": state_offset, "log_offset": log_offset}
