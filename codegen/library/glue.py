"""Rendering the templates: the C around the kernels, and the files that build systems read."""

from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import jinja2

from rowloom.codegen.library.contents import Contents
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.native.abi import ABI_VERSION
from rowloom.schedules.formats import UNIT
from rowloom.schedules.recurrent import sizes as recurrent_sizes
from rowloom.schedules.targets.features import ARM_FEATURES, X86_FEATURES
from rowloom.schedules.tiles import attention_sizes
from rowloom.schedules.tiles.division import FEW_TOKENS, WorkDivision
from rowloom.schedules.tiles.operands import MOST_CHUNKS
from rowloom.schedules.tiles.settings import MOST_TILE_TOKENS, AttentionTiles, MatmulTiles
from rowloom.schedules.tiles.space import MOST_STEP_ROWS, MOST_TILE_ROWS, TOKEN_BLOCKS

LIBRARY_TEMPLATES = ("api", "attention", "dispatch", "executor", "matmul", "recurrent")
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rowloom.templates", ""),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.globals.update(x86_features=X86_FEATURES, arm_features=ARM_FEATURES)


def render(groups: Collection[str], folder: Path, **context: Any) -> list[Path]:
    """Write the templates of some subfolders to `folder`, side by side."""
    written = []
    for template in TEMPLATES.list_templates(extensions=["j2"]):
        parent, _, name = template.removesuffix(".j2").rpartition("/")
        if parent in groups:
            written.append(folder / name)
            text = TEMPLATES.get_template(template).render(context, abi_version=ABI_VERSION)
            written[-1].write_text(text, encoding="utf-8")
    return written


def render_glue(contents: Sequence[Contents], folder: Path) -> list[Path]:
    """Write the library's C to `folder`, and return the sources among it."""
    units = dict.fromkeys(unit for part in contents for unit in part.units)
    written = render(
        LIBRARY_TEMPLATES,
        folder,
        unit=UNIT,
        few_tokens=FEW_TOKENS,
        most_tile_tokens=MOST_TILE_TOKENS,
        most_tile_rows=MOST_TILE_ROWS,
        most_step_rows=MOST_STEP_ROWS,
        most_block_tokens=max(TOKEN_BLOCKS),
        tile_names=[field.name for field in fields(AttentionTiles)],
        matmul_tile_names=[field.name for field in fields(MatmulTiles) if field.type is not str],
        division_names=[field.name for field in fields(WorkDivision)],
        most_chunks=MOST_CHUNKS,
        executor=contents[0].executor(),
        attention=attention_sizes,
        recurrent=recurrent_sizes,
        cache_types=[tensor_type(name) for name in attention_sizes.CACHE_TYPES],
        operators=contents[0].operators(),
        prototypes={unit.symbol(name): text for unit in units for name, text in unit.signatures.items()},
        sets=[part.table() for part in contents],
    )
    return [path for path in written if path.suffix == ".c"]
