"""The JSON files of a checkpoint, with checked access to their values."""

import json
from pathlib import Path
from typing import Any

from rowloom.runtime.errors import RowloomError


class JsonObject:
    """A JSON object in which null counts as absent."""

    def __init__(self, values: Any, origin: str) -> None:
        if not isinstance(values, dict):
            raise RowloomError(f"{origin} is not a JSON object; download the model again")
        self.values: dict[str, Any] = {key: value for key, value in values.items() if value is not None}
        self.origin = origin
        self._nulls = values.keys() - self.values.keys()

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "JsonObject":
        if optional and not path.exists():
            return cls({}, str(path))
        if not path.is_file():
            raise RowloomError(f"{path} is missing; convert needs a model as Transformers saves it")
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise RowloomError(f"{path} is not valid JSON ({error}); fix it or download it again") from error
        return cls(values, str(path))

    def with_defaults(self, defaults: dict[str, Any]) -> "JsonObject":
        """Fill in the keys that are missing. One that is null was switched off, and stays so."""
        return JsonObject(defaults | dict.fromkeys(self._nulls) | self.values, self.origin)

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def section(self, key: str) -> "JsonObject":
        return JsonObject(self.get(key, {}), f"{key} in {self.origin}")

    def components(self, stage: str) -> list[dict[str, Any]]:
        """A stage of tokenizer.json, such as "normalizer", as the list of its components."""
        component = self.section(stage).values
        if component.get("type") == "Sequence":
            return next(value for value in component.values() if isinstance(value, list))
        return [component] if component else []

    def count(self, key: str, default: int | None = None) -> int:
        return self.integer(key, default, 1, 2**32 - 1)

    def integer(self, key: str, default: int | None, least: int, most: int) -> int:
        """32768.0 will do, as scripts that scale a setting write it so."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise self.invalid(key, "a positive integer" if least == 1 else f"an integer from {least}")
        return int(value)

    def number_within(self, key: str, least: float, most: float) -> float:
        value = self.get(key)
        if type(value) not in (int, float) or not least <= value <= most:
            raise self.invalid(key, f"a number from {least:g} to {most:g}")
        return float(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str) -> str:
        value = self.get(key)
        if type(value) is not str:
            raise self.invalid(key, "a string")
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

    def invalid(self, key: str, expected: str) -> RowloomError:
        return RowloomError(f"{self.origin} has {self._shown(key)}; it must be {expected}")

    def _shown(self, key: str) -> str:
        return f"{key} = {json.dumps(self.values[key]):.80}" if key in self.values else f"no {key}"
