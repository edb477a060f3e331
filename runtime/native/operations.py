"""The operations that native code runs, laid out as in templates/executor/plan.c.j2."""

from ctypes import POINTER, Structure, c_float, c_int32, c_int64, c_size_t, c_void_p
from enum import IntEnum

from rowloom.runtime.native.abi import Weights


class Epilogue(IntEnum):
    """What a projection does with its products."""

    STORE = 0
    ADD = 1
    SILU_GATE = 2
    GELU_GATE = 3


class Buffer(Structure):
    """One row of `width` floats for each token of a batch."""

    _fields_ = [("data", c_void_p), ("stride", c_size_t), ("width", c_int64)]


class Linear(Structure):
    _fields_ = [("w", Weights), ("expert_stride", c_size_t), ("bias", c_void_p), ("y", Buffer)]


class Embed(Structure):
    _fields_ = [("table", Weights), ("scale", c_float), ("y", Buffer)]


class Project(Structure):
    _fields_ = [
        ("x", Buffer),
        ("norm", c_void_p),
        ("epsilon", c_float),
        *((name, c_int32) for name in ("epilogue", "count", "first_for_outputs")),
        ("linears", Linear * 3),
    ]


class Attend(Structure):
    _fields_ = [
        *((name, c_int32) for name in ("heads", "kv_heads", "head_size", "rotary", "style", "window")),
        *((name, c_float) for name in ("scale", "epsilon")),
        *((name, c_void_p) for name in ("q_norm", "k_norm", "cache")),
        *((name, Buffer) for name in ("q", "k", "v", "y", "angles")),
    ]


class AddNorm(Structure):
    _fields_ = [("x", Buffer), ("y", Buffer), ("norm", c_void_p), ("epsilon", c_float)]


class MixExperts(Structure):
    _fields_ = [
        *((name, Buffer) for name in ("x", "scores", "normed", "ids", "shares")),
        ("norm", c_void_p),
        ("epsilon", c_float),
        *((name, Linear) for name in ("gate", "up", "down")),
    ]


class Cap(Structure):
    _fields_ = [("y", Buffer), ("cap", c_float)]


KINDS: tuple[type[Structure], ...] = (Embed, Project, Attend, AddNorm, MixExperts, Cap)


class Operation(Structure):
    _fields_ = [("kind", c_int32), ("for_outputs", c_int32), ("arguments", c_void_p)]


class Step(Structure):
    _fields_ = [
        ("operations", POINTER(Operation)),
        ("count", c_int64),
        *((name, c_void_p) for name in ("shared", "ids", "logits")),
        *((name, c_int64) for name in ("tokens", "outputs", "position", "angles_position")),
    ]
