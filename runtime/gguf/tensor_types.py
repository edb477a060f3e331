"""The tensor types that a GGUF file can hold, with ik_llama.cpp's ids and sizes."""

from dataclasses import dataclass, replace
from functools import cache

from rowloom.runtime.errors import RowloomError

DEFINITION_KEYS = "rowloom.format."


@dataclass(frozen=True)
class TensorType:
    """What the container needs to know of a type. Its bit layout is in `rowloom.schedules.formats`."""

    name: str
    id: int
    file_type: int | None  # general.file_type of a file that is mostly of this type
    block_columns: int
    block_bytes: int  # of one row
    header_bytes: int = 0  # of one row, before its blocks
    interleave: int = 1  # rows stored together
    base: str | None = None  # the type that repacks to this one and back without loss
    mainline: bool = False  # mainline llama.cpp knows it by this id and size
    definition: str | None = None  # of a user's format: the fingerprint of what its bytes mean
    # ik_llama.cpp's products, unlike its dequantiser, enlarge some types' weights. So do our models.
    product_gain: float = 1

    @property
    def family(self) -> str:
        """Types of one family repack to one another without loss."""
        return self.base or self.name

    @property
    def known(self) -> bool:
        return self.block_bytes > 0

    def row_bytes(self, cols: int) -> int:
        if not self.known:
            raise RowloomError(
                f"rowloom cannot read or copy a tensor of {self.name}; use another quantisation"
            )
        return self.header_bytes + cols // self.block_columns * self.block_bytes

    def holds(self, rows: int, cols: int) -> bool:
        return rows % self.interleave == 0 and cols % self.block_columns == 0


STORED_TYPES = (
    TensorType("F32", 0, 0, 1, 4, mainline=True),
    TensorType("F16", 1, 1, 1, 2, mainline=True),
    TensorType("Q4_0", 2, 2, 32, 18, mainline=True),
    TensorType("Q4_1", 3, 3, 32, 20, mainline=True),
    TensorType("Q5_0", 6, 8, 32, 22, mainline=True),
    TensorType("Q5_1", 7, 9, 32, 24, mainline=True),
    TensorType("Q8_0", 8, 7, 32, 34, mainline=True),
    TensorType("Q8_1", 9, None, 32, 36, mainline=True),
    TensorType("Q2_K", 10, 10, 256, 84, mainline=True),
    TensorType("Q3_K", 11, 12, 256, 110, mainline=True),
    TensorType("Q4_K", 12, 15, 256, 144, mainline=True),
    TensorType("Q5_K", 13, 17, 256, 176, mainline=True),
    TensorType("Q6_K", 14, 18, 256, 210, mainline=True),
    TensorType("Q8_K", 15, None, 256, 296),
    TensorType("IQ2_XXS", 16, 19, 256, 66, mainline=True),
    TensorType("IQ2_XS", 17, 20, 256, 74, mainline=True),
    TensorType("IQ3_XXS", 18, 23, 256, 98, mainline=True),
    TensorType("IQ1_S", 19, 24, 256, 50, mainline=True),
    TensorType("IQ4_NL", 20, 25, 32, 18, mainline=True),
    TensorType("IQ3_S", 21, 26, 256, 110, mainline=True),
    TensorType("IQ2_S", 22, 29, 256, 82, mainline=True),
    TensorType("IQ4_XS", 23, 30, 256, 136, mainline=True),
    TensorType("I8", 24, None, 1, 1, mainline=True),
    TensorType("I16", 25, None, 1, 2, mainline=True),
    TensorType("I32", 26, None, 1, 4, mainline=True),
    TensorType("I64", 27, None, 1, 8, mainline=True),
    TensorType("F64", 28, None, 1, 8, mainline=True),
    TensorType("IQ1_M", 29, 31, 256, 56, mainline=True),
    TensorType("BF16", 30, 32, 1, 2, mainline=True),
    TensorType("TQ1_0", 34, 36, 256, 54, mainline=True),
    TensorType("TQ2_0", 35, 37, 256, 66, mainline=True),
    TensorType("MXFP4", 39, 38, 32, 17, mainline=True),
    TensorType("NVFP4", 40, 39, 64, 36, mainline=True),
    TensorType("Q1_0", 41, 40, 128, 18, mainline=True),
    TensorType("Q2_0", 42, 41, 64, 18, mainline=True),
    TensorType("F8_E4M3", 43, 42, 1, 1, mainline=True),
    TensorType("Q6_0", 133, 135, 32, 26),
    TensorType("IQ1_BN", 134, 136, 64, 13, header_bytes=2),
    TensorType("IQ2_BN", 135, 137, 64, 16, header_bytes=4),
    TensorType("IQ2_K", 137, 138, 256, 76),
    TensorType("IQ3_K", 138, 139, 256, 110),
    TensorType("IQ4_K", 139, 140, 256, 144),
    TensorType("IQ5_K", 140, 141, 256, 176),
    TensorType("IQ6_K", 141, 142, 256, 212),
    TensorType("IQ4_KS", 144, 145, 256, 136, header_bytes=4),
    TensorType("IQ2_KS", 145, 147, 256, 70, header_bytes=2),
    TensorType("IQ4_KSS", 146, 148, 256, 128, header_bytes=4),
    TensorType("Q8_KV", 151, 149, 32, 32, header_bytes=8),
    TensorType("IQ5_KS", 152, 150, 256, 168, header_bytes=4),
    TensorType("IQ2_KT", 153, 151, 256, 68, header_bytes=4, product_gain=1.05),
    TensorType("IQ3_KT", 154, 152, 256, 100, header_bytes=4, product_gain=1.01),
    TensorType("IQ4_KT", 155, 153, 256, 128, header_bytes=4),
    TensorType("IQ3_KS", 156, 154, 256, 102, header_bytes=2),
    TensorType("IQ2_KL", 157, 155, 256, 86, header_bytes=2),
    TensorType("IQ1_KT", 158, 156, 256, 56, header_bytes=4),
    TensorType("BF16_R16", 230, 232, 2, 4, interleave=16, base="BF16"),
    TensorType("Q4_0_R8", 202, 202, 32, 18, interleave=8, base="Q4_0"),
    TensorType("MXFP4_R8", 353, 351, 32, 17, interleave=8, base="MXFP4"),
    TensorType("IQ4_NL_R4", 220, 225, 32, 18, interleave=4, base="IQ4_NL"),
    TensorType("Q5_0_R4", 206, 208, 32, 22, interleave=4, base="Q5_0"),
    TensorType("Q6_0_R4", 233, 335, 32, 26, interleave=4, base="Q6_0"),
    TensorType("Q8_0_R8", 208, 207, 32, 34, interleave=8, base="Q8_0"),
    TensorType("Q8_K_R8", 399, 399, 256, 258, interleave=8),
    TensorType("Q8_K_R16", 397, None, 256, 258, interleave=16),
    TensorType("Q8_KV_R8", 398, 398, 32, 32, header_bytes=4, interleave=8),
    TensorType("Q2_K_R4", 210, 210, 256, 84, interleave=4, base="Q2_K"),
    TensorType("Q3_K_R4", 211, 211, 256, 110, interleave=4, base="Q3_K"),
    TensorType("Q4_K_R4", 212, 214, 256, 144, interleave=4, base="Q4_K"),
    TensorType("Q5_K_R4", 213, 216, 256, 176, interleave=4, base="Q5_K"),
    TensorType("Q6_K_R4", 214, 218, 256, 210, interleave=4, base="Q6_K"),
    TensorType("IQ4_XS_R8", 223, 230, 256, 136, interleave=8, base="IQ4_XS"),
    TensorType("IQ2_K_R4", 337, 338, 256, 76, interleave=4, base="IQ2_K"),
    TensorType("IQ3_K_R4", 338, 339, 256, 110, interleave=4, base="IQ3_K"),
    TensorType("IQ4_K_R4", 339, 340, 256, 144, interleave=4, base="IQ4_K"),
    TensorType("IQ5_K_R4", 340, 341, 256, 176, interleave=4, base="IQ5_K"),
    TensorType("IQ4_KS_R4", 344, 345, 256, 136, header_bytes=4, interleave=4, base="IQ4_KS"),
    TensorType("IQ5_KS_R4", 352, 350, 256, 168, header_bytes=4, interleave=4, base="IQ5_KS"),
    TensorType("IQ2_BN_R4", 335, 337, 64, 16, header_bytes=4, interleave=4, base="IQ2_BN"),
    TensorType("IQ2_XXS_R4", 216, 219, 256, 66, interleave=4, base="IQ2_XXS"),
    TensorType("IQ2_XS_R4", 217, 220, 256, 74, interleave=4, base="IQ2_XS"),
    TensorType("IQ2_S_R4", 222, 229, 256, 82, interleave=4, base="IQ2_S"),
    TensorType("IQ3_XXS_R4", 218, 223, 256, 98, interleave=4, base="IQ3_XXS"),
    TensorType("IQ3_S_R4", 221, 226, 256, 110, interleave=4, base="IQ3_S"),
    TensorType("IQ1_S_R4", 219, 224, 32, 6, header_bytes=2, interleave=4),
    TensorType("IQ1_M_R4", 229, 231, 32, 7, header_bytes=2, interleave=4),
)

TYPES_BY_NAME = {kind.name: kind for kind in STORED_TYPES}
TYPES_BY_ID = {kind.id: kind for kind in STORED_TYPES}
INTERLEAVED_FORM = {kind.base: kind for kind in STORED_TYPES if kind.base}


def unknown_type(id: int) -> TensorType:
    """Of a tensor that can be listed and passed over, but whose size in bytes nothing here knows."""
    return TensorType(f"unknown type {id}", id, None, block_columns=1, block_bytes=0)


def add_type(kind: TensorType) -> None:
    """Learn a user's format. It takes the place of any earlier one with its name or its id."""
    for earlier in {TYPES_BY_NAME.get(kind.name, kind), TYPES_BY_ID.get(kind.id, kind)} - {kind}:
        remove_type(earlier)
    TYPES_BY_NAME[kind.name] = TYPES_BY_ID[kind.id] = kind


def remove_type(kind: TensorType) -> None:
    assert kind.definition, "the package's own types stay"
    if TYPES_BY_ID.get(kind.id) == kind:
        del TYPES_BY_NAME[kind.name], TYPES_BY_ID[kind.id]


def definition_metadata(kind: TensorType) -> dict[str, str]:
    """The keys by which a file says which definition of a user's format it needs."""
    prefix = f"{DEFINITION_KEYS}{kind.id}"
    return {f"{prefix}.name": kind.name, f"{prefix}.definition": kind.definition} if kind.definition else {}


# What the id of a layout in memory adds to that of its base type, by its rows.
MEMORY_ID_OFFSETS = {16: 1000, 8: 2000}


def memory_type(kind: TensorType, rows: int) -> TensorType:
    """The type of one of our own layouts, which are made at load and never written to a file."""
    base = TYPES_BY_NAME[kind.family]
    if base.block_bytes == 1:  # single bytes are gathered in words, so a row cannot end at just any column
        base = replace(base, block_columns=32, block_bytes=32)
    return replace(
        base,
        name=f"{base.name}_W{rows}",
        id=base.id + MEMORY_ID_OFFSETS[rows],
        file_type=None,
        interleave=rows,
        base=base.name,
        mainline=False,
    )


@cache
def _memory_types(base: TensorType) -> dict[str, TensorType]:
    layouts = [memory_type(base, rows) for rows in MEMORY_ID_OFFSETS if not base.base]
    return {layout.name: layout for layout in layouts}


def tensor_type(name: str | TensorType) -> TensorType:
    """Look a type up by its name, in any case."""
    if isinstance(name, TensorType):
        return name
    if kind := TYPES_BY_NAME.get(name.upper()):
        return kind
    base = TYPES_BY_NAME.get(name.upper().rpartition("_")[0])
    if base and name.upper() in _memory_types(base):
        return _memory_types(base)[name.upper()]
    raise RowloomError(f"unknown format {name!r}; `codegen info` lists the formats")
