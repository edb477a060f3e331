"""Reading heads from a caller's own KV cache, as rows of floats."""

from tvm import te

from rowloom.schedules.attention.rows import map_rows
from rowloom.schedules.formats import FORMATS, Format
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.attention_sizes import CACHE_TYPES
from rowloom.schedules.tir.intrinsics import in_registers
from rowloom.schedules.tir.lowering import Kernel, Stage, View
from rowloom.schedules.tir.vector_loops import schedule_of
from rowloom.schedules.tir.vectors import Expr, convert, view_as

# `stride` counts bytes, and `y_stride` floats.
_PARAMETERS = "const void *stored, int32_t stride, int32_t rows, int32_t n, float *y, int32_t y_stride"


def cache_type_kernels(target: Target) -> list[Kernel]:
    formats = [FORMATS[name] for name in CACHE_TYPES]
    return [
        Kernel(f"read_{each.name}", _PARAMETERS, (_blocks if each.scheme.code else _floats)(target, each))
        for each in formats
    ]


def _sizes() -> list[Expr]:
    return [te.var(name, "int32") for name in ("stride", "rows", "n", "y_stride")]


def _floats(target: Target, format: Format) -> list[Stage]:
    stride, rows, n, y_stride = _sizes()
    kind, element_bytes = format.fields["V"].kind, format.block_bytes // format.columns
    stored = te.placeholder((rows, n), "float32" if kind == "f32" else "uint16", "stored")

    def as_float(element: Expr) -> Expr:
        if kind == "bf16":
            return view_as("float32", convert("int32", element) << 16)
        return target.primitives.half_to_float(element) if kind == "f16" else element

    views = {"stored": View("stored", 0, (stride // element_bytes, 1))}
    return map_rows(
        lambda row, i: as_float(stored(row, i)), rows, n, target.lanes, "y", y_stride, views, ragged=True
    )


def _blocks(target: Target, format: Format) -> list[Stage]:
    """For a 16-bit scale, and codes that fill the low bits of all bytes before the next plane of bits."""
    stride, rows, n, y_stride = _sizes()
    scale_field, code_field, code_of = format.fields["D"], format.fields["Q"], format.scheme.code
    assert code_of
    lanes, blocks, planes = target.lanes, n // format.columns, format.columns // code_field.count
    code_bits = 8 // planes
    scales = te.placeholder((rows, blocks), "uint16", "scales")
    codes = te.placeholder((rows, blocks, code_field.count), "int8", "codes")

    def element(row: Expr, block: Expr, plane: Expr, k: Expr, lane: Expr) -> Expr:
        code = convert("int32", codes(row, block, k * lanes + lane))
        if planes > 1:
            code = code >> plane * code_bits & (1 << code_bits) - 1
        return convert("float32", code_of(code)) * target.primitives.half_to_float(scales(row, block))

    sch = schedule_of(te.compute((rows, blocks, planes, code_field.count // lanes, lanes), element, "result"))
    in_registers(sch, sch.get_loops("result")[2:])
    views = {
        "scales": View("stored", scale_field.offset // 2, (stride // 2, format.block_bytes // 2)),
        "codes": View("stored", code_field.offset, (stride, format.block_bytes, 1)),
        "result": View("y", 0, (y_stride, format.columns, code_field.count, lanes, 1)),
    }
    return [Stage(sch.mod["main"], views)]
