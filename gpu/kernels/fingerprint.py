"""Fingerprints of kernels, which change only with what changes the compiled code.

A Triton function is read from its source, so Triton need not be imported. Comments, docstrings, formatting,
and the names of variables and helper functions do not count.
"""

import ast
import hashlib
import importlib.util
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import orjson

from gpu.kernels.launch import Kernel, Launch

_JIT_PACKAGE = "gpu.kernels.jit"


def source_fingerprint(function: str) -> str:
    """The digest of a `Kernel.function`, with all the functions and constants that it uses."""
    return _source_fingerprint(*importlib.util.resolve_name(function, _JIT_PACKAGE).rsplit(".", 1))


def kernel_fingerprint(kernel: Kernel) -> str:
    """The digest of one compilation."""
    parameters = [sorted(kernel.pointers), sorted(kernel.sizes), sorted(kernel.constants)]
    options = [kernel.warps, kernel.stages, kernel.rereads, sorted(kernel.unaligned)]
    return digest([source_fingerprint(kernel.function), parameters, options])


def launches_fingerprint(launches: Iterable[Launch]) -> str:
    """The digest of some launches, in any order. How much each prefetches does not count."""
    described = {
        digest(
            [
                each.algorithm,
                kernel_fingerprint(each.kernel),
                each.grid,
                dict(each.sizes) | {"ahead_bytes": 0},
            ]
        )
        for each in launches
    }
    return digest(sorted(described))


def digest(value: object) -> str:
    """SHA-256 of a value's JSON, with its keys sorted."""
    options = orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY
    return hashlib.sha256(orjson.dumps(value, option=options)).hexdigest()


@cache
def _source_fingerprint(module: str, name: str) -> str:
    definitions, imports = _parse(module)
    if name in imports:
        source, original = imports[name]
        return (
            _source_fingerprint(source, original)
            if source.startswith(_JIT_PACKAGE)
            else f"{source}.{original}"
        )
    definition = definitions[name]
    nodes = list(ast.walk(definition))
    assigned = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    parameters = [n.arg for n in nodes if isinstance(n, ast.arg)]
    variables = {variable: index for index, variable in enumerate(dict.fromkeys(parameters + assigned))}

    def canonical(node: object) -> object:
        match node:
            case ast.Name(used) | ast.arg(used) if used in variables:
                return [variables[used], canonical(getattr(node, "annotation", None))]
            case ast.Name(used) if used != name and (used in definitions or used in imports):
                return _source_fingerprint(module, used)
            case ast.FunctionDef():
                body = node.body[ast.get_docstring(node) is not None :]
                return canonical([node.decorator_list, node.args, body])
            case ast.AST():
                # Fields that are empty are left out, since Python's versions differ in which they have.
                found = {
                    key: canonical(value) for key, value in ast.iter_fields(node) if value not in (None, [])
                }
                return [type(node).__name__, found]
            case list():
                return list(map(canonical, node))
        return repr(node)

    return digest(canonical(definition))[:16]


@cache
def _parse(module: str) -> tuple[dict[str, ast.AST], dict[str, tuple[str, str]]]:
    """A module's functions and constants, and the module and original name of each name that it imports."""
    spec = importlib.util.find_spec(module)
    if not (spec and spec.origin):
        raise ModuleNotFoundError(module)
    definitions: dict[str, ast.AST] = {}
    imports: dict[str, tuple[str, str]] = {}
    for statement in ast.parse(Path(spec.origin).read_bytes()).body:
        match statement:
            case ast.FunctionDef(name):
                definitions[name] = statement
            case ast.Assign([ast.Name(name)], value):
                definitions[name] = value
            case ast.ImportFrom(str(source), aliases):
                imports |= {alias.asname or alias.name: (source, alias.name) for alias in aliases}
    return definitions, imports
