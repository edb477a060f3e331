"""Where a checkpoint's files are: in a folder, or on the Hub until they are needed."""

import os
from collections.abc import Sequence
from pathlib import Path

from rowloom.codegen.huggingface.json_object import JsonObject
from rowloom.codegen.huggingface.names import ON_HUB
from rowloom.codegen.huggingface.weights import entry_names, shard_names
from rowloom.codegen.system.paths import user_path
from rowloom.runtime.errors import RowloomError

DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._folder, self._repository = user_path(source), None
        remote = ON_HUB.fullmatch(source) if isinstance(source, str) else None
        if not self._folder.exists() and remote and remote["repository"] == source:
            self._repository = remote["repository"]
        elif not self._folder.is_dir():
            raise RowloomError(
                f"{source} is not a folder; give the one that holds config.json, or a Hugging Face OWNER/NAME"
            )
        self.name = Path(os.path.abspath(self._folder)).name

    def descriptions(self) -> Path:
        """The folder, with at least the configuration and the tokenizer in it."""
        folder = self._with(DESCRIPTIONS)
        if (folder / "adapter_config.json").exists():
            raise RowloomError(
                f"{folder} holds a PEFT adapter (adapter_config.json), which convert would leave out; "
                "merge it with merge_and_unload(), or delete that file if the weights already include it"
            )
        return folder

    def weights(self, config: JsonObject) -> Path:
        """The folder, with the weights in it too."""
        entries = entry_names(config)
        shards = shard_names(self._with(entries), config)
        return self._folder if set(shards) <= set(entries) else self._with(shards)

    def _with(self, patterns: Sequence[str]) -> Path:
        if self._repository:
            from huggingface_hub import snapshot_download

            from rowloom.codegen.huggingface.hub import hub_errors

            with hub_errors(self._repository):
                self._folder = Path(snapshot_download(self._repository, allow_patterns=list(patterns)))
        return self._folder
