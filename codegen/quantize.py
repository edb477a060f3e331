"""Quantise the weights of a GGUF file, and choose the type of each tensor."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rowloom.codegen.files.choices import TypeChoice
from rowloom.codegen.files.imatrix import Floats, ImportanceMatrix
from rowloom.codegen.files.metadata import MIXTURE_KEY, stored_metadata, type_metadata
from rowloom.codegen.files.mixes import Mix, find_mix
from rowloom.codegen.files.model_outline import EMBEDDING, OUTPUT, ModelOutline
from rowloom.codegen.files.patterns import name_pattern
from rowloom.codegen.files.relayout import base_type
from rowloom.codegen.files.retyping import quantized_tensors
from rowloom.codegen.files.roles import why_untouched
from rowloom.codegen.files.stream import FLOATS, TensorStream
from rowloom.codegen.files.writable import fitted, laid_out_like, writable_type
from rowloom.codegen.files.writer import write_gguf
from rowloom.codegen.system.atomic import check_output
from rowloom.codegen.system.paths import user_path
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME, TensorType
from rowloom.schedules.formats import FORMATS

MXFP4 = TYPES_BY_NAME["MXFP4"]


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
        find_mix(self.type)
        self._rules(tied=False)

    @property
    def mix(self) -> Mix:
        return find_mix(self.type)

    def choose(self, model: ModelOutline) -> list[TypeChoice]:
        """The type of each of a model's tensors."""
        mix, rules, tensors, architecture = (
            self.mix,
            self._rules(model.tied),
            model.tensors,
            model.architecture,
        )
        for pattern, _ in rules[len(rules) - len(self.tensor_types) :]:
            if not any(pattern.search(tensor.name) for tensor in tensors):
                raise RowloomError(f"no tensor's name matches {pattern.pattern!r}; --dry-run lists the names")

        def choose_one(tensor: TensorStream) -> TypeChoice:
            if reason := why_untouched(tensor, architecture):
                return TypeChoice(tensor, tensor.type, reason)
            if self.leave_output_tensor and tensor.name == OUTPUT:
                return TypeChoice(tensor, tensor.type, "left as asked")
            if asked := next((kind for pattern, kind in rules if pattern.search(tensor.name)), None):
                return fitted(TypeChoice(tensor, asked, "as asked"))
            if architecture == "gpt-oss" and base_type(tensor.type) == MXFP4 and not self.allow_requantize:
                # Its experts were published in MXFP4, so even its "BF16" files hold them that way.
                return fitted(TypeChoice(tensor, laid_out_like(mix.type, MXFP4), "published in MXFP4"))
            return fitted(TypeChoice(tensor, mix.type) if self.pure else mix.choose(tensor, model))

        return [self._allowed(choose_one(tensor)) for tensor in tensors]

    def _rules(self, tied: bool) -> list[tuple[re.Pattern[str], TensorType]]:
        named = [
            (EMBEDDING, self.token_embedding_type),
            (f"per_layer_{EMBEDDING}", self.token_embedding_type),
            (EMBEDDING if tied else OUTPUT, self.output_tensor_type),
        ]
        rules = [(re.compile(f"^{re.escape(name)}$"), writable_type(kind)) for name, kind in named if kind]
        for rule in self.tensor_types:
            pattern, _, kind = rule.rpartition("=")
            if not pattern:
                raise RowloomError(
                    f"{rule!r} names no type for tensors; write PATTERN=TYPE, as in attn_v=Q8_0"
                )
            rules.append((name_pattern(pattern), writable_type(kind)))
        return rules

    def _allowed(self, choice: TypeChoice) -> TypeChoice:
        source = base_type(choice.tensor.type)
        if choice.changes and choice.tensor.type.name not in FORMATS:
            raise RowloomError(
                f"{choice.tensor.name} is {choice.tensor.type.name}, which rowloom cannot decode; "
                "start from the F32, F16 or BF16 model"
            )
        if source.name in FLOATS or source == base_type(choice.type) or self.allow_requantize:
            return choice
        raise RowloomError(
            f"{choice.tensor.name} is already {choice.tensor.type.name}, and rounding it again loses more; "
            "start from the F32, F16 or BF16 model, or pass --allow-requantize"
        )


def quantize(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: str | Recipe,
    *,
    imatrix: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> list[TypeChoice]:
    """Write `out` and return what became of each tensor. `recipe` may be just the name of a type or a mix."""
    source, out = user_path(source), user_path(out)
    recipe = Recipe(recipe) if isinstance(recipe, str) else recipe
    matrix = ImportanceMatrix.read(user_path(imatrix)) if imatrix else None
    with GgufFile.open(source) as file:
        tensors = [TensorStream.of_stored(tensor) for tensor in file.tensors.values()]
        metadata = stored_metadata(file)
        choices = recipe.choose(ModelOutline(tensors, metadata, guided=matrix is not None))
        if not choices:
            raise RowloomError(f"{source} has no tensors; give a model's file")
        importance = _importance(choices, matrix) if matrix else {}
        if matrix:
            choices = [_with_importance_remark(choice, importance) for choice in choices]
        if dry_run:
            return choices
        check_output(out, force, [*file.paths, matrix.path] if matrix else file.paths)
        metadata.pop(MIXTURE_KEY, None)  # of the weights that these replace
        metadata |= type_metadata(recipe.mix.file_type)
        if matrix:
            metadata = {
                key: value for key, value in metadata.items() if not key.startswith("quantize.imatrix.")
            }
            metadata |= matrix.metadata()
        write_gguf(out, metadata, quantized_tensors(choices, importance), force, threads)
    return choices


def _importance(choices: Sequence[TypeChoice], matrix: ImportanceMatrix) -> dict[str, Floats]:
    found = {choice.tensor.name: matrix.importance(choice.tensor) for choice in choices}
    if all(values is None for values in found.values()):
        raise RowloomError(
            f"{matrix.path} names none of the model's tensors; use an importance matrix of this model"
        )
    return {name: values for name, values in found.items() if values is not None}


def _with_importance_remark(choice: TypeChoice, importance: dict[str, Floats]) -> TypeChoice:
    if not choice.changes or choice.tensor.name in importance:
        return choice
    return replace(choice, remark="; ".join(filter(None, [choice.remark, "not in the importance matrix"])))
