"""Finds the operators. Each module of `drivers` and of `per_token` defines the one of its own name."""

import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from rowloom.schedules.operators import drivers, per_token
from rowloom.schedules.operators.step import COLUMNS_PER_ITEM, MOST_SEGMENTS, STRUCTURES


def per_token_generators() -> list[str]:
    """What makes each operator's kernel, as "module:name" within `rowloom.schedules`. They need TVM."""
    names = [module.name for module in pkgutil.iter_modules(per_token.__path__)]
    return [f"operators.per_token.{name}:{name}" for name in names]


def executor_declarations(per_token_operators: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """All that the executor's templates and the runtime need to know, as JSON."""
    names = [module.name for module in pkgutil.iter_modules(drivers.__path__)]
    driven = [pkgutil.resolve_name(f"{drivers.__name__}.{name}:{name}").as_json() for name in names]
    return {
        "most_segments": MOST_SEGMENTS,
        "columns_per_item": COLUMNS_PER_ITEM,
        "structures": {
            structure: {name: asdict(field) for name, field in fields.items()}
            for structure, fields in STRUCTURES.items()
        },
        "operators": [*driven, *per_token_operators],
    }
