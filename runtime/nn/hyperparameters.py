"""The metadata that sets a model's arithmetic. Every key is either used or known to change nothing."""

from dataclasses import dataclass

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.header import DAMAGED

MAX_LAYERS = 1 << 10
MAX_WIDTH = 1 << 18
MAX_HEADS = 1 << 10
MAX_HEAD_SIZE = 512
MAX_EXPERTS = 1 << 10
MAX_CONTEXT = 1 << 24
MAX_COUNT = (1 << 32) - 1
USE_ADAPTER = "run this model through the llama.cpp adapter"
WEIGHT_TRANSFORMS = "prism.hadamard."  # the only keys without the architecture's name that change results

OTHER_MODALITIES = ("vision.", "mm.", "audio.")  # the keys of image and sound encoders
# Tensor shapes say the same, or the key concerns a part that the model lacks.
DESCRIPTIVE = {
    "vocab_size",
    "feed_forward_length",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "attention.sliding_window_pattern",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
}
# Features that are not implemented, with the values that turn them off.
NEUTRAL: dict[str, tuple[float, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_feed_forward_length": (0,),
    "expert_gating_func": (1,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "residual_scale": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "use_parallel_residual": (False,),
}


@dataclass(frozen=True)
class Heads:
    """The shape of a layer's attention."""

    count: int
    kv_count: int
    size: int


class Hyperparameters:
    """Checked values of the keys under the architecture's name, which are given without that name."""

    def __init__(self, file: GgufFile, context: int | None) -> None:
        self._file = file
        self._prefix = f"{file.text('general.architecture')}."
        self._read: set[str] = set()

        self.layers = self.count("block_count", MAX_LAYERS)
        self.width = self.count("embedding_length", MAX_WIDTH)
        # Where layers differ, these are the largest.
        self.heads = max(self.by_layer("attention.head_count", MAX_HEADS, minimum=0)) or 1
        self.kv_heads = max(self.by_layer("attention.head_count_kv", MAX_HEADS, self.heads, minimum=0)) or 1
        self.head_size = self._head_size("", self.width // self.heads)
        self.epsilon = self.number("attention.layer_norm_rms_epsilon", 0, 1)
        self.trained_context = self._trained_context()
        if context is not None and not 1 <= context <= MAX_CONTEXT:
            raise RowloomError(f"cannot hold a context of {context} tokens; choose 1 to {MAX_CONTEXT}")
        # At positions that it never saw, a model writes nonsense.
        self.context = min(self.trained_context, context or MAX_CONTEXT)

    def _trained_context(self) -> int:
        """Files that turn YaRN on often keep the unscaled length as their `context_length`."""
        stated = self.count("context_length", MAX_COUNT)
        if self.raw("rope.scaling.type") not in ("yarn", "linear"):
            return stated
        original = self.count("rope.scaling.original_context_length", MAX_COUNT, 0, minimum=0)
        return max(stated, int(original * self.number("rope.scaling.factor", 0, 1e6, 0.0)))

    def _head_size(self, suffix: str, default: int) -> int:
        key, value_key = f"attention.key_length{suffix}", f"attention.value_length{suffix}"
        size = self.count(key, MAX_HEAD_SIZE, default)
        if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
            raise self.error(key, f"is {size}, not an even number from 2 to {MAX_HEAD_SIZE}; {USE_ADAPTER}")
        if self.count(value_key, MAX_HEAD_SIZE, size) != size:
            raise self.unsupported(value_key)
        return size

    def heads_of(self, layer: int, suffix: str = "") -> Heads:
        """With the suffix "_swa", the head size is that of the sliding-window layers."""
        count = self.count("attention.head_count", MAX_HEADS, layer=layer)
        kv_count = self.count("attention.head_count_kv", MAX_HEADS, count, layer=layer)
        if count % kv_count:
            raise self.error("attention.head_count_kv", f"does not divide {count} heads; {DAMAGED}")
        return Heads(count, kv_count, self._head_size(suffix, self.head_size))

    def count(
        self, key: str, maximum: int, default: int | None = None, minimum: int = 1, layer: int | None = None
    ) -> int:
        """A whole number. With `layer`, the file may also list one for each layer."""
        listed = self.raw(key)
        if not isinstance(listed, list):
            return self._file.integer(self._use(key), default, minimum=minimum, maximum=maximum)
        if layer is None:
            raise self.error(key, f"is given layer by layer, which is not supported; {USE_ADAPTER}")
        self._use(key)
        if len(listed) != self.layers or not isinstance(listed[layer], int):
            raise self.error(key, f"does not hold a whole number for each layer; {DAMAGED}")
        if not minimum <= listed[layer] <= maximum:
            raise self.error(key, f"holds {listed[layer]}, outside {minimum} to {maximum}; {DAMAGED}")
        return int(listed[layer])

    def by_layer(self, key: str, maximum: int, default: int | None = None, minimum: int = 1) -> list[int]:
        return [self.count(key, maximum, default, minimum, layer) for layer in range(self.layers)]

    def flag(self, key: str, default: bool) -> bool:
        return self._file.flag(self._use(key), default)

    def number(self, key: str, minimum: float, maximum: float, default: float | None = None) -> float:
        value = self._file.number(self._use(key), default)
        if not minimum <= value <= maximum:
            raise self.error(key, f"is {value:g}, outside {minimum:g} to {maximum:g}; {DAMAGED}")
        return value

    def text(self, key: str, default: str) -> str:
        return self._file.text(self._use(key), default)

    def raw(self, key: str) -> object:
        return self._file.metadata.get(self._prefix + key)

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each layer. Unless the file lists them, the last of every `period` layers is False."""
        if isinstance(self.raw(key), list):
            return [bool(flag) for flag in self.by_layer(key, 1, minimum=0)]
        period = self.count(key, MAX_LAYERS, period)
        return [(layer + 1) % period != 0 for layer in range(self.layers)]

    def windows(self, period: int) -> list[int]:
        """Each layer's window, or 0 where it sees the whole context."""
        window = self.window()
        return [window if local else 0 for local in self.pattern("attention.sliding_window_pattern", period)]

    def window(self) -> int:
        """How many positions a sliding window sees; 0 without one."""
        return self.count("attention.sliding_window", (1 << 31) - 1, default=0, minimum=0)

    def ignore(self, key: str) -> None:
        self._use(key)

    def refuse_unread(self) -> None:
        """Call once the architecture has read all that it implements."""
        if self._prefix + "attention.sliding_window" not in self._read and 0 < self.window() < self.context:
            problem = f"is not supported for this architecture; use a context (-c) of {self.window()} or less"
            raise self.error("attention.sliding_window", problem)
        for name, value in self._file.metadata.items():
            if name.startswith(WEIGHT_TRANSFORMS):
                raise self._file.error(
                    f"the weights need {name[:100]!r}, which is not supported; {USE_ADAPTER}"
                )
            key = name.removeprefix(self._prefix)
            concerns_text = key != name and not key.startswith(OTHER_MODALITIES)
            harmless = not concerns_text or key in DESCRIPTIVE or value in NEUTRAL.get(key, ())
            if not harmless and name not in self._read:
                raise self.unsupported(key)

    def unsupported(self, key: str) -> RowloomError:
        return self.error(key, f"= {self.raw(key)!r:.60} is not supported; {USE_ADAPTER}")

    def error(self, key: str, problem: str) -> RowloomError:
        return self._file.error(f"{self._prefix}{repr(key)[1:-1]:.100} {problem}")

    def _use(self, key: str) -> str:
        self._read.add(self._prefix + key)
        return self._prefix + key
