"""The metadata that sets a model's arithmetic. Every key is either used or known to change nothing."""

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.header import DAMAGED

MAX_LAYERS = 1 << 10
MAX_WIDTH = 1 << 18
MAX_HEADS = 1 << 10
MAX_HEAD_SIZE = 512
MAX_EXPERTS = 1 << 10
MAX_CONTEXT = 1 << 24
USE_ADAPTER = "run this model through the llama.cpp adapter"
WEIGHT_TRANSFORMS = "prism.hadamard."  # the only keys without the architecture's name that change results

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
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_beta_fast": (32,),
    "rope.scaling.yarn_beta_slow": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "use_parallel_residual": (False,),
}


class Hyperparameters:
    """Checked values of the keys under the architecture's name, which are given without that name."""

    def __init__(self, file: GgufFile, context: int | None) -> None:
        self._file = file
        self._prefix = f"{file.text('general.architecture')}."
        self._read: set[str] = set()

        self.layers = self.count("block_count", MAX_LAYERS)
        self.width = self.count("embedding_length", MAX_WIDTH)
        self.heads = self.count("attention.head_count", MAX_HEADS)
        self.kv_heads = self.count("attention.head_count_kv", MAX_HEADS, self.heads)
        self.head_size = self.count("attention.key_length", MAX_HEAD_SIZE, self.width // self.heads)
        self.epsilon = self.number("attention.layer_norm_rms_epsilon", 0, 1)
        self.trained_context = self.count("context_length", (1 << 32) - 1)
        self.context = min(self.trained_context, MAX_CONTEXT) if context is None else context
        if not 1 <= self.context <= MAX_CONTEXT:
            raise RowloomError(f"cannot hold a context of {context} tokens; choose 1 to {MAX_CONTEXT}")
        if self.heads % self.kv_heads:
            raise self.error("attention.head_count_kv", f"does not divide {self.heads} heads; {DAMAGED}")
        if self.head_size % 2 or not 0 < self.head_size <= MAX_HEAD_SIZE:
            problem = f"is {self.head_size}, not an even number from 2 to {MAX_HEAD_SIZE}; {USE_ADAPTER}"
            raise self.error("attention.key_length", problem)
        if self.count("attention.value_length", MAX_HEAD_SIZE, self.head_size) != self.head_size:
            raise self.unsupported("attention.value_length")

    def count(self, key: str, maximum: int, default: int | None = None, minimum: int = 1) -> int:
        if isinstance(self.raw(key), list):
            raise self.error(key, f"is given layer by layer, which is not supported; {USE_ADAPTER}")
        return self._file.integer(self._use(key), default, minimum=minimum, maximum=maximum)

    def number(self, key: str, minimum: float, maximum: float, default: float | None = None) -> float:
        value = self._file.number(self._use(key), default)
        if not minimum <= value <= maximum:
            raise self.error(key, f"is {value:g}, outside {minimum:g} to {maximum:g}; {DAMAGED}")
        return value

    def text(self, key: str, default: str) -> str:
        return self._file.text(self._use(key), default)

    def raw(self, key: str) -> object:
        return self._file.metadata.get(self._prefix + key)

    def windows(self, period: int) -> list[int]:
        """Each layer's window. Unless the file says otherwise, one layer in `period` has none."""
        key, window = "attention.sliding_window_pattern", self.window()
        local = self.raw(key)
        if not isinstance(local, list):
            period = self.count(key, MAX_LAYERS, period)
            local = [(index + 1) % period for index in range(self.layers)]
        if len(local) != self.layers or not isinstance(local[0], int):
            raise self.error(key, f"does not hold a flag for each layer; {DAMAGED}")
        return [window if flag else 0 for flag in local]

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
            harmless = key == name or key in DESCRIPTIVE or value in NEUTRAL.get(key, ())
            if not harmless and name not in self._read:
                raise self.unsupported(key)

    def unsupported(self, key: str) -> RowloomError:
        return self.error(key, f"= {self.raw(key)!r:.60} is not supported; {USE_ADAPTER}")

    def error(self, key: str, problem: str) -> RowloomError:
        return self._file.error(f"{self._prefix}{repr(key)[1:-1]:.100} {problem}")

    def _use(self, key: str) -> str:
        self._read.add(self._prefix + key)
        return self._prefix + key
