"""The JSON files of a checkpoint, with checked access to their values."""

import json
from pathlib import Path
from typing import Any

from rowloom.runtime.errors import RowloomError


class Settings:
    """A JSON object in which null counts as absent."""

    def __init__(self, values: Any, origin: str) -> None:
        if not isinstance(values, dict):
            raise RowloomError(f"{origin} is not a JSON object; download the model again")
        self.values: dict[str, Any] = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "Settings":
        if optional and not path.exists():
            return cls({}, str(path))
        if not path.is_file():
            raise RowloomError(f"{path} is missing; convert needs a model as Transformers saves it")
        try:
            return cls(json.loads(path.read_bytes()), str(path))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise RowloomError(f"{path} is not valid JSON ({error}); fix it or download it again") from error

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, {}), f"{key} in {self.origin}")

    def steps(self, stage: str) -> list[dict[str, Any]]:
        """A stage of tokenizer.json, such as "normalizer", as the list of its steps."""
        step = self.section(stage).values
        if step.get("type") == "Sequence":
            return next(value for value in step.values() if isinstance(value, list))
        return [step] if step else []

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 2**32:
            raise self._invalid(key, "a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self._invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            raise self._invalid(key, "true or false")
        return value

    def text(self, key: str) -> str:
        value = self.get(key)
        if type(value) is not str:
            raise self._invalid(key, "a string")
        return value

    def require(self, implemented: dict[str, Any]) -> None:
        """Refuse a setting that differs from the only value that the converted model can express."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                raise self.unsupported(key)

    def unsupported(self, key: str) -> RowloomError:
        return RowloomError(
            f"{self.origin} has {self._shown(key)}, which is not implemented; "
            "try llama.cpp's convert_hf_to_gguf.py"
        )

    def _invalid(self, key: str, expected: str) -> RowloomError:
        return RowloomError(f"{self.origin} has {self._shown(key)}; it must be {expected}")

    def _shown(self, key: str) -> str:
        return f"{key} = {json.dumps(self.values[key]):.80}" if key in self.values else f"no {key}"
