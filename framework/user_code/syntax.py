"""Describes a function's code by its syntax tree, which is independent of formatting and of the Python version."""

import __future__

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}


@cache  # a later edit of the file must not change the description of code that is already running
def describe_code(code: CodeType) -> str:
    """Falls back to bytecode if there is no matching source, as after `exec` or an edit of the file."""
    node = _find_function_node(code)
    if node is None:
        return _describe_bytecode(code)
    return repr(_serialise_node([isinstance(node, ast.AsyncFunctionDef), node.args, node.body]))


def find_global_names(code: CodeType) -> list[str]:
    loads = (instruction for inner in _walk_code(code) for instruction in dis.get_instructions(inner))
    return sorted({load.argval for load in loads if load.opname == "LOAD_NAME" or "GLOBAL" in load.opname})


def _find_function_node(code: CodeType) -> FunctionNode | None:
    with warnings.catch_warnings(action="ignore"):  # Python has already shown this source's SyntaxWarnings
        try:
            module = ast.parse("".join(linecache.getlines(code.co_filename)))
        except (SyntaxError, ValueError):
            return None
        for statement in module.body:
            nodes = [
                node for node in ast.walk(statement) if isinstance(node, FunctionNode) and _matches_position(node, code)
            ]
            # A notebook compiles a cell one statement at a time, which can give other bytecode than a whole file.
            if nodes and any(_compiles_to(body, code) for body in (module.body, [statement])):
                return nodes[-1]  # the innermost
    return None


def _matches_position(node: FunctionNode, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    # Several lambdas can share a line.
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    positions = [(line or 0, column or 0) for line, _, column, end_column in code.co_positions() if end_column]
    is_candidate = (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    return is_candidate and any(start <= position < end for position in positions)


def _compiles_to(statements: list[ast.stmt], code: CodeType) -> bool:
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        compiled = compile(ast.Module(statements, []), code.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError:
        return False
    return code in _walk_code(compiled)


def _serialise_node(value: Any) -> Any:
    """Omits docstrings, annotations and empty fields, since a newer Python adds fields."""
    if isinstance(value, list):
        return [_serialise_node(item) for item in value if not _is_docstring(item)]
    if not isinstance(value, ast.AST):
        return value
    fields = {name: _serialise_node(field) for name, field in ast.iter_fields(value) if name not in _IGNORED_FIELDS}
    return type(value).__name__, sorted((name, field) for name, field in fields.items() if field not in (None, []))


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _describe_bytecode(code: CodeType) -> str:
    constants = [_describe_constant(constant) for constant in code.co_consts]
    return repr((code.co_code, code.co_exceptiontable, constants, code.co_names, code.co_varnames))


def _describe_constant(constant: object) -> object:
    if isinstance(constant, CodeType):
        return _describe_bytecode(constant)
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant  # set order varies by process


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)
