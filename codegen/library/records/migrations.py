"""Bringing tuning records of earlier versions up to date.

Reading a record already covers the usual changes: a setting that it lacks takes its default, and an old
record's setting that no longer exists, or may no longer have its value, is left out. A step is needed only
where a field or a setting has a new name, or a value has a new meaning.
"""

from collections.abc import Callable, Mapping
from typing import Any

Json = dict[str, Any]

# All the values that version 1 could write. A record with any other is damaged, not outdated.
_VERSION_1_VALUES: Mapping[str, Any] = {
    "rounded": (False, True),
    "pairs": range(5),
    "tile_tokens": range(1, 13),
    "tile_vectors": (1, 2, 3, 4, 6),
    "unroll": (2, 4, 8),
    "panel_columns": [1 << power for power in range(7, 15)],
    "token_block": (32, 64, 128, 256, 512),
    "panel_from": (3, 5, 7, 9, 13, 17, 25, 33),
    "streams": (1, 2, 4, 8),
    "prefetch_bytes": (1024, 2048, 3072, 4096, 8192, 16384),
    "keep_layout": (False, True),
    "attention_rows": range(1, 13),
    "attention_vectors": (1, 2, 4, 8),
    "attention_tiles": (1, 2, 3, 4, 6, 8, 12, 16),
    "attention_page": (64, 128, 256),
    "prompt": range(1, 1 << 16),
    "generation": range(1, 1 << 16),
}


def check_settings(settings: Mapping[str, object], allowed: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name not in allowed:
            raise ValueError(f"the setting {name[:40]!r} is unknown")
        if type(value) is not type(allowed[name][0]) or value not in allowed[name]:
            raise ValueError(f"{name} cannot be {value!r:.40}")


def _rename_settings(record: Json, **new_names: str) -> None:
    record["settings"] = {new_names.get(name, name): value for name, value in record["settings"].items()}
    record["searched"] = [new_names.get(name, name) for name in record["searched"]]


def _drop_setting(record: Json, name: str) -> None:
    record["settings"].pop(name, None)
    record["searched"] = [other for other in record["searched"] if other != name]


def _from_version_1(record: Json) -> None:
    if (schedules := record.pop("schedule_version", None)) != 1:
        raise ValueError(f"it is for schedule version {schedules!r:.20}, not 1")
    check_settings(record["settings"], _VERSION_1_VALUES)
    _drop_setting(record, "prefetch_bytes")  # it was a distance within each of several streams
    record["task"] = record.pop("kernel", None)
    if record["settings"].get("keep_layout") and isinstance(record["task"], dict):
        record["settings"]["layout"] = record["task"].get("format")
    _drop_setting(record, "keep_layout")
    _rename_settings(record, rounded="requantized", pairs="winograd_steps")


# Each step changes a record in place, to the next version.
STEPS: Mapping[int, Callable[[Json], None]] = {1: _from_version_1}
FORMAT_VERSION = max(STEPS) + 1


def migrate(record: Json) -> None:
    """The record's `format_version`, `settings` and `searched` are known to have their types."""
    version = record["format_version"]
    if version not in (*STEPS, FORMAT_VERSION):
        raise ValueError(f"its format has version {version}, and this rowloom reads 1 to {FORMAT_VERSION}")
    for step in range(version, FORMAT_VERSION):
        STEPS[step](record)
    record["format_version"] = FORMAT_VERSION
