"""Where a checkpoint's files are: in a folder, or on the Hub until they are needed."""

import os
from collections.abc import Sequence
from pathlib import Path

from rowloom.codegen.huggingface.names import ON_HUB
from rowloom.codegen.huggingface.weights import INDEX, shard_names
from rowloom.runtime.errors import RowloomError

SETTINGS = (
    *(
        "config.json",
        INDEX,
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "added_tokens.json",
    ),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._folder, self._repository = Path(source).expanduser(), None
        remote = ON_HUB.fullmatch(source) if isinstance(source, str) else None
        if not self._folder.exists() and remote and remote["repository"] == source:
            self._repository = remote["repository"]
        elif not self._folder.is_dir():
            raise RowloomError(
                f"{source} is not a folder; give the one that holds config.json, or a Hugging Face OWNER/NAME"
            )
        self.name = Path(os.path.abspath(self._folder)).name

    def settings(self) -> Path:
        """The folder, with at least the configuration and the tokenizer in it."""
        return self._with(SETTINGS)

    def weights(self) -> Path:
        """The folder, with the weights in it too. Call `settings` first."""
        return self._with([*SETTINGS, *shard_names(self._folder)])

    def _with(self, patterns: Sequence[str]) -> Path:
        if self._repository:
            from huggingface_hub import snapshot_download

            from rowloom.codegen.huggingface.hub import hub_errors

            with hub_errors(self._repository):
                self._folder = Path(snapshot_download(self._repository, allow_patterns=list(patterns)))
        return self._folder
