"""One module for each value of `general.architecture`. Its `describe` records the forward pass."""

from collections.abc import Callable

from rowloom.runtime.architectures import (
    gemma3,
    gemma4,
    gpt_oss,
    lfm2,
    llama,
    mistral3,
    phi3,
    qwen2,
    qwen3,
    qwen3moe,
    qwen35,
    qwen35moe,
    smollm3,
)
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.hyperparameters import USE_ADAPTER
from rowloom.runtime.nn.network import Network

ARCHITECTURES: dict[str, Callable[[Network], Value]] = {
    "gemma3": gemma3.describe,
    "gemma4": gemma4.describe,
    "gpt-oss": gpt_oss.describe,
    "lfm2": lfm2.describe,
    "llama": llama.describe,
    "mistral3": mistral3.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3moe": qwen3moe.describe,
    "qwen35": qwen35.describe,
    "qwen35moe": qwen35moe.describe,
    "smollm3": smollm3.describe,
}


def architecture_of(file: GgufFile) -> Callable[[Network], Value]:
    name = file.text("general.architecture")
    if name not in ARCHITECTURES:
        raise file.error(
            f"the architecture {name[:80]!r} is not supported, only {', '.join(ARCHITECTURES)}; {USE_ADAPTER}"
        )
    return ARCHITECTURES[name]
