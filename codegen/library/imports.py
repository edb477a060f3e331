"""Digests of the code that a module runs: its own, and that of every module of rowloom that it imports."""

import ast
import importlib.util
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from rowloom.codegen.system.cache import digest
from rowloom.runtime.native.version import PACKAGE


def imported_code(modules: Iterable[str]) -> dict[str, str]:
    """The `code_digest` of these modules and of all that they import, at any depth, by full name."""
    found: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name not in found and _source_file(name):
            found[name], imports = _read(name)
            waiting += [*imports, name.rpartition(".")[0]]  # a package runs before its modules
    return dict(sorted(found.items()))


def code_digest(module: str) -> str:
    """Of one module. Comments, docstrings and layout do not count."""
    return _read(module)[0]


@cache
def _source_file(module: str) -> Path | None:
    """None for another project's module, and for a name that is not a module."""
    top, *parts = module.split(".")
    path = PACKAGE.joinpath(*parts)
    candidates = (path / "__init__.py", path.with_suffix(".py")) if top == "rowloom" else ()
    return next(filter(Path.is_file, candidates), None)


@cache
def _read(module: str) -> tuple[str, list[str]]:
    path = _source_file(module)
    assert path, f"there is no module {module}"
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    tree, imports = ast.parse(path.read_bytes(), path), list[str]()
    for node in ast.walk(tree):
        imports += _imported_names(node, package)
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return digest(ast.dump(tree)), imports


def _imported_names(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield source
        yield from (f"{source}.{alias.name}" for alias in node.names)
