"""Turns a Python function into a per-token operator: its declaration, and its kernel for each target.

The annotations of the function's parameters declare the arguments. The kernel takes them in that order, a
table followed by its length, and then the result `y` and its length `n`.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from tvm import te, tirx

from rowloom.schedules.operators.declaration import FLOAT, INPUT, OUTPUT, TABLE, Division, Operator
from rowloom.schedules.targets import Target
from rowloom.schedules.tir import vector_loops
from rowloom.schedules.tir.lowering import Kernel, Loop, Stage
from rowloom.schedules.tir.vector_loops import Combine, Reductions, scalar, vector
from rowloom.schedules.tir.vectors import Expr

# As long as the result, which may take its place in memory.
Row = Annotated[Expr, INPUT, "float32"]
Element = Row  # one of a row's
Indices = Annotated[Expr, INPUT, "int32"]
Table = Annotated[Expr, TABLE, "float32"]  # of any length
Scalar = Annotated[Expr, FLOAT, "float32"]

Term = Callable[[Expr], Expr]  # from an index to a value
C_TYPES = {"float32": "float", "int32": "int32_t"}


class Loops:
    """The vectorised loops of a kernel, which run in the order in which they are asked for."""

    def __init__(self, target: Target) -> None:
        self.n = te.var("n", "int64")  # the result's length
        self.stages: list[Stage | Loop] = []
        self.scalars: dict[str, str] = {}
        self.result_type = "float32"
        self._lanes = target.lanes

    def result(self, dtype: str = "float32") -> Any:
        """What has been stored so far."""
        return vector("y", self.n, dtype)

    def store(self, element: Term) -> None:
        """y[i] = element(i)"""
        self.store_part(0, self.n, element)

    def store_part(self, start: Expr, count: Expr, element: Term) -> None:
        """y[start + i] = element(i)"""
        self.stages += vector_loops.elementwise(element, count, (self._lanes, 1), offset=start)

    def store_one(self, index: Expr, value: Expr) -> None:
        self.result_type = str(value.ty.dtype)
        self.stages += vector_loops.elementwise(lambda _: value, 1, (1,), offset=index)

    def total(self, term: Term) -> Expr:
        return self.reduce(term, self.n, lambda a, b: a + b, tirx.const(0, "float32"))

    def reduce(self, term: Term, count: Expr, combine: Combine, first: Expr) -> Expr:
        reductions = Reductions()
        widths = vector_loops.reduction_widths(self._lanes)
        return self.once(reductions.reduce(term, count, widths, combine, first), reductions)

    def once(self, value: Expr, reductions: Reductions | None = None) -> Expr:
        """Compute a scalar here, for later loops to read."""
        name = f"scalar{len(self.scalars)}"
        output = scalar(name, value)
        self.scalars[name] = str(output.dtype)
        self.stages.append((reductions or Reductions()).stage(output))
        return vector(name, 1, self.scalars[name])(0)

    @contextmanager
    def repeat(self, count: Expr) -> Iterator[Expr]:
        """Run the loops of a `with` block `count` times. `count` is the length of the result or a table."""
        outer, self.stages = self.stages, []
        turn = te.var(f"turn{len(outer)}", "int64")
        yield turn
        self.stages = [*outer, Loop(turn.name, count.name, self.stages)]


@dataclass(frozen=True)
class TokenOperator:
    name: str
    parameters: dict[str, Any]  # the annotation of each
    define: Callable[..., None]  # takes the loops, then the arguments
    division: Division

    def __call__(self, target: Target) -> Kernel:
        loops = Loops(target)
        fields, arguments, c_parameters = {}, [], []
        for name, annotation in self.parameters.items():
            fields[name], dtype = annotation.__metadata__
            if fields[name] == FLOAT:
                arguments.append(te.var(name, dtype))
                c_parameters.append(f"float {name}")
            elif fields[name] == TABLE:
                arguments.append(vector(name, te.var(f"{name}_size", "int64"), dtype))
                c_parameters.append(f"const float *{name}, int64_t {name}_size")
            else:
                arguments.append(vector(name, loops.n, dtype))
                c_parameters.append(f"const {C_TYPES[dtype]} *{name}")
        self.define(loops, *arguments)
        return Kernel(
            self.name,
            ", ".join([*c_parameters, f"{C_TYPES[loops.result_type]} *y, int64_t n"]),
            loops.stages,
            aliased=True,
            scalars=loops.scalars,
            declaration=Operator(self.name, fields | {"y": OUTPUT}, self.division).as_json(),
        )


def _annotations(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.annotation for each in parameters if each.annotation is not Loops}


def per_token(define: Callable[..., None]) -> TokenOperator:
    """Declare an operator that needs a token's whole row. `define` takes `Loops`, then the arguments."""
    return TokenOperator(define.__name__, _annotations(define), define, "tokens")


def elementwise(element: Callable[..., Expr]) -> TokenOperator:
    """Declare an operator by its value for one element of each row."""

    def define(loops: Loops, *arguments: Any) -> None:
        loops.store(lambda i: element(*(x(i) if isinstance(x, te.Tensor) else x for x in arguments)))

    return TokenOperator(element.__name__, _annotations(element), define, "columns")
