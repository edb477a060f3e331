"""Per-token operators under the names that model files use. `apply` reaches any other."""

from rowloom.runtime.nn.graph import Value, apply


def swiglu(gate: Value, up: Value) -> Value:
    return apply("silu_gate", gate, up)


def geglu(gate: Value, up: Value) -> Value:
    return apply("gelu_gate", gate, up)


def clamped_swiglu(gate: Value, up: Value) -> Value:
    return apply("clamped_gate", gate, up)


def soft_cap(x: Value, cap: float) -> Value:
    """cap * tanh(x / cap), or `x` itself for a cap of 0."""
    return apply("soft_cap", x, cap) if cap else x


def take(values: Value, indices: Value) -> Value:
    return apply("take", indices, values)
