"""From scheduled tensor expressions to plain C functions that refer to no TVM symbol."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from rowloom.schedules.tir.vectors import SHIMS, Expr, shim

SCALAR_TYPES = {"int32_t": "int32", "int64_t": "int64", "float": "float32"}

# Without it, LLVM spills vectors across cache lines and pages, which can cost two thirds of the speed.
_ALIGN_STACK = """
    define i32 @align_stack() {
      %slot = alloca i8, align 64
      call void asm sideeffect "", "*m"(ptr elementtype(i8) %slot)
      ret i32 0
    }"""

Parameters = Mapping[str, Expr]  # of a kernel, by name


@dataclass(frozen=True)
class View:
    """Where a tensor lies behind a pointer parameter. Offset and strides count the tensor's elements."""

    pointer: str
    offset: Expr = 0
    strides: Sequence[Expr] = ()


@dataclass(frozen=True)
class Stage:
    """A scheduled function. A tensor lies densely at the pointer of its own name, unless it has a view.

    `expand` may rewrite the unrolled, vectorised body, given the kernel's parameters by name.
    """

    function: Any
    views: Mapping[str, View] = field(default_factory=dict)
    expand: Callable[[Any, Parameters], Any] | None = None


@dataclass(frozen=True)
class Loop:
    """Stages that run as many times as the parameter `count` says. They see the turn as `variable`."""

    variable: str
    count: str
    stages: Sequence["Stage | Loop"]


@dataclass(frozen=True)
class Kernel:
    """`void name(parameters)`, which runs its stages in order. Variables bind to parameters by name.

    Pointers need only their elements' alignment. Indices are 32-bit unless a tensor's shape says otherwise.
    """

    name: str
    parameters: str  # as in C: "const float *x, float *y, int32_t n"
    stages: Sequence[Stage | Loop | Callable[[Parameters], list[Any]]]  # or what gives statements directly
    aliased: bool = False  # memory written through one pointer may be read through another
    scalars: Mapping[str, str] = field(default_factory=dict)  # the types of values passed between stages
    declaration: Mapping[str, Any] | None = None  # of the operator that it computes, if the executor runs it


_EXPOSE_VECTORS = tvm.transform.Sequential(
    [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.VectorizeLoop(),
        tirx.transform.UnrollLoop(),
        tirx.transform.ConvertSSA(),
        tirx.transform.StmtSimplify(),
    ]
)
# Flattening leaves sums of ramps and broadcasts, which would be loaded lane by lane unless simplified.
_FINISH = tvm.transform.Sequential(
    [tirx.transform.FlattenBuffer(), tirx.transform.StmtSimplify(), tirx.transform.LowerIntrin()]
)


def _apply(passes: Any, function: Any) -> Any:
    with tvm.transform.PassContext(config={"tirx.UnrollLoop": {"explicit_unroll": True}}):
        return passes(tvm.IRModule({"main": function}))["main"]


def _parameters(kernel: Kernel) -> dict[str, Expr]:
    pointer = tvm.ir.PointerType(tvm.ir.PrimType("uint8"), "global")
    return {
        name: tirx.Var(name, pointer if star else SCALAR_TYPES[ctype])
        for ctype, star, name in re.findall(r"(\w+) (\*?)(\w+)(?:,|$)", kernel.parameters)
    }


def _bind(stage: Stage, parameters: Parameters, target: Any) -> list[Any]:
    """The stage's lowered body, in terms of the kernel's parameters."""
    function = _apply(_EXPOSE_VECTORS, stage.function.with_attr("target", target))
    replacements: dict[Any, Any] = {}
    declarations = []

    def substitute(variable: Any) -> Any:
        if variable in replacements:
            return replacements[variable]
        scalar = parameters.get(variable.name)
        return scalar if scalar is not None and scalar.ty == variable.ty else variable

    tensors = list(filter(tirx.is_buffer_var, function.params))
    for tensor in tensors:
        view = stage.views.get(tensor.name, View(tensor.name))
        if view.pointer in parameters:
            shape, strides, offset = tvm_ffi.structural_map(
                [tensor.shape, list(view.strides), view.offset], (tirx.Var, substitute)
            )
            # TVM would otherwise promise LLVM 64-byte alignment.
            placed = tirx.decl_buffer(
                shape,
                tensor.dtype,
                tensor.name,
                strides=strides,
                elem_offset=offset,
                data_alignment=1,
                layout=None,
            )
            data = tirx.reinterpret(tirx.buffer_data_pointer_type(placed), parameters[view.pointer])
            declarations.append(tirx.DeclBuffer(placed, data=data))
            replacements[tensor] = placed
    body = tvm_ffi.structural_map(function.body, (tirx.Var, substitute))
    body = stage.expand(body, parameters) if stage.expand else body
    _require_placed(stage, body, tensors, replacements)
    return [*declarations, body]


def _require_placed(stage: Stage, body: Any, tensors: Sequence[Any], placed: Container[Any]) -> None:
    """Views find their tensors by name, so a renamed tensor must not go unnoticed."""
    viewed = {stage.views[tensor.name].pointer for tensor in tensors if tensor.name in stage.views}
    if unused := {view.pointer for view in stage.views.values()} - viewed:
        raise LookupError(f"no view of the pointer {min(unused)} names a tensor of the stage")
    unplaced = {tensor for tensor in tensors if tensor not in placed}
    if lost := unplaced and unplaced.intersection(tirx.analysis.undefined_vars(body)):
        raise LookupError(f"the tensor {lost.pop().name} has no view, and no pointer of its own name")


def _statements(stages: Sequence[Any], parameters: Parameters, target: Any) -> list[Any]:
    statements = []
    for stage in stages:
        if isinstance(stage, Stage):
            statements += _bind(stage, parameters, target)
        elif isinstance(stage, Loop):
            count = parameters[stage.count]
            turn = tirx.Var(stage.variable, count.ty)
            body = tirx.SeqStmt(_statements(stage.stages, {**parameters, stage.variable: turn}, target))
            statements.append(tirx.For(turn, tirx.const(0, count.ty.dtype), count, tirx.ForKind.SERIAL, body))
        else:
            statements += stage(parameters)
    return statements


def lower(kernel: Kernel, symbol: str, target: Any) -> Any:
    parameters = _parameters(kernel)
    cells = {
        name: tirx.decl_buffer((1,), dtype, name, scope="local", layout=None)
        for name, dtype in kernel.scalars.items()
    }
    pointers = {name: cell.data for name, cell in cells.items()}
    body = [
        *map(tirx.AllocBuffer, cells.values()),
        *_statements(kernel.stages, parameters | pointers, target),
    ]
    attributes = {
        "target": target,
        "global_symbol": symbol,
        "tirx.noalias": not kernel.aliased,
        "s_tir": True,
    }
    statement = tirx.SeqStmt([tirx.Evaluate(shim("int32", "align_stack", _ALIGN_STACK, pure=False)), *body])
    function = tirx.PrimFunc(list(parameters.values()), statement, tvm.ir.TupleType([]))
    return _apply(_FINISH, function.with_attr(attributes))


def compile_kernels(kernels: Mapping[str, Kernel], llvm_options: Mapping[str, Any]) -> Any:
    """A TVM module that defines each kernel under the symbol that is its key."""
    target = tvm.target.Target(dict(llvm_options))
    functions = {symbol: lower(kernel, symbol, target) for symbol, kernel in kernels.items()}
    names: set[str] = set()
    tvm_ffi.structural_walk(list(functions.values()), (tvm.ir.StringImm, lambda text: names.add(text.value)))
    symbol, first = next(iter(functions.items()))
    for name in sorted(names & SHIMS.keys()):
        first = first.with_body(
            tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(SHIMS[name]), first.body)
        )
    return tvm.target.codegen.build_module(tvm.IRModule({**functions, symbol: first}), target)
