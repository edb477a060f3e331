"""Which type each tensor is quantised to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rowloom.codegen.files.plan import Step, name_pattern, why_not_interleaved, why_untouched
from rowloom.codegen.files.stream import FLOATS, TensorStream
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import INTERLEAVED_FORM, TYPES_BY_NAME, TensorType

_BASE_TYPES = ("BF16", "Q8_0", "Q6_0", "Q5_0", "Q4_0", "IQ4_NL", "MXFP4")
MODEL_TYPES = (
    *(name for base in _BASE_TYPES for name in (base, INTERLEAVED_FORM[base].name)),
    *("Q8_K_R8", "Q8_K_R16", "F16", "F32"),
)
TENSOR_TYPES = (*MODEL_TYPES, "Q6_K", "Q6_K_R4")
Q8_0, Q6_K = TYPES_BY_NAME["Q8_0"], TYPES_BY_NAME["Q6_K"]
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
MANY_EXPERTS = 4  # beside so many experts, 8-bit keys and values cost almost nothing


def base_type(kind: TensorType) -> TensorType:
    return TYPES_BY_NAME[kind.base] if kind.base else kind


def _writable(name: str, choices: Sequence[str] = TENSOR_TYPES) -> TensorType:
    if name.upper() not in choices:
        raise RowloomError(
            f"cannot quantize to {name}; choose one of {', '.join(choices)}, "
            "or quantize with llama.cpp's llama-quantize and then run `codegen repack`"
        )
    return TYPES_BY_NAME[name.upper()]


@dataclass(frozen=True)
class Recipe:
    """llama-quantize's choices. Of `tensor_types`, each "PATTERN=TYPE", the first that matches counts."""

    type: str
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    tensor_types: Sequence[str] = ()
    pure: bool = False
    leave_output_tensor: bool = False
    allow_requantize: bool = False

    def __post_init__(self) -> None:
        _writable(self.type, MODEL_TYPES)
        self._rules(tied=False)

    @property
    def kind(self) -> TensorType:
        return _writable(self.type)

    def plan(self, tensors: Sequence[TensorStream]) -> list[Step]:
        tied = all(tensor.name != OUTPUT for tensor in tensors)
        rules, experts = self._rules(tied), max((tensor.matrices for tensor in tensors), default=1)
        for pattern, _ in rules[len(rules) - len(self.tensor_types) :]:
            if not any(pattern.search(tensor.name) for tensor in tensors):
                raise RowloomError(f"no tensor's name matches {pattern.pattern!r}; --dry-run lists the names")

        def choose(tensor: TensorStream) -> Step:
            if reason := why_untouched(tensor):
                return Step(tensor, tensor.type, reason)
            if self.leave_output_tensor and tensor.name == OUTPUT:
                return Step(tensor, tensor.type, "left as asked")
            if asked := next((kind for pattern, kind in rules if pattern.search(tensor.name)), None):
                return _fitted(Step(tensor, asked, "as asked"))
            return _fitted(self._usual(tensor, tensor.name == (EMBEDDING if tied else OUTPUT), experts))

        return [self._allowed(choose(tensor)) for tensor in tensors]

    def _rules(self, tied: bool) -> list[tuple[re.Pattern[str], TensorType]]:
        named = [
            (EMBEDDING, self.token_embedding_type),
            (EMBEDDING if tied else OUTPUT, self.output_tensor_type),
        ]
        rules = [(re.compile(f"^{re.escape(name)}$"), _writable(kind)) for name, kind in named if kind]
        for rule in self.tensor_types:
            pattern, _, kind = rule.rpartition("=")
            if not pattern:
                raise RowloomError(
                    f"{rule!r} names no type for tensors; write PATTERN=TYPE, as in attn_v=Q8_0"
                )
            rules.append((name_pattern(pattern), _writable(kind)))
        return rules

    def _usual(self, tensor: TensorStream, is_output: bool, experts: int) -> Step:
        kind = self.kind
        if self.pure or kind.block_bytes >= kind.block_columns:
            return Step(tensor, kind)
        if is_output:
            return Step(tensor, _laid_out_like(kind, Q6_K), "the output needs more bits")
        if experts >= MANY_EXPERTS and tensor.name.endswith(("attn_k.weight", "attn_v.weight")):
            return Step(tensor, _laid_out_like(kind, Q8_0), "small beside the experts")
        return Step(tensor, kind)

    def _allowed(self, step: Step) -> Step:
        source = base_type(step.tensor.type)
        if source.name in FLOATS or source == base_type(step.type) or self.allow_requantize:
            return step
        raise RowloomError(
            f"{step.tensor.name} is already {step.tensor.type.name}, and rounding it again loses more; "
            "start from the F32, F16 or BF16 model, or pass --allow-requantize"
        )


def _laid_out_like(model: TensorType, base: TensorType) -> TensorType:
    return INTERLEAVED_FORM[base.name] if model.interleave > 1 else base


def _fitted(step: Step) -> Step:
    """Fall back to the nearest type that the tensor's shape and use allow."""
    tensor, kind = step.tensor, step.type
    columns = base_type(kind).block_columns
    if tensor.cols % columns:
        reason = f"columns are no multiple of {columns}"
        if columns > Q8_0.block_columns:
            return _fitted(Step(tensor, _laid_out_like(kind, Q8_0), reason))
        return Step(tensor, tensor.type, reason)
    if kind.interleave > 1 and (reason := why_not_interleaved(tensor, kind)):
        return Step(tensor, base_type(kind) if kind.base else Q8_0, reason)
    return step
