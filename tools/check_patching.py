#!/usr/bin/env python3
"""Fails if code outside d2_ddp_guard/runtime/ changes another library. ruff bans the functions that own the process."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "d2_ddp_guard"
_EXCUSE = "# not a patch:"
_SETTERS = {"setattr", "delattr", "set_attribute", "replaced"}
_TABLES = {"os.environ", "sys.path", "sys.meta_path", "sys.modules", "sys.path_hooks"}
_MUTATORS = {"append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
_GLOBAL_HOOK = re.compile(r"register_(optimizer_step|module)_\w*hook")


def faults_in(source: str, *, may_patch: bool = False) -> list[tuple[int, str]]:
    """Returns the line and a description of each change that `source` makes to code that is not the guard's."""
    tree, lines = ast.parse(source), source.splitlines()
    imported = dict(_imports(tree))
    faults = [(1, "it imports unittest.mock")] * any(each.startswith("unittest") for each in imported.values())
    foreign = {name for name, home in imported.items() if not home.startswith(PACKAGE.name)}
    for node in () if may_patch else ast.walk(tree):
        if isinstance(node, ast.expr) and (what := _change(node, foreign)) and _EXCUSE not in lines[node.lineno - 1]:
            faults.append((node.lineno, what))
    return sorted(faults)


def _imports(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Yields each imported name, with the dotted path of what it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name.partition(".")[0], each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((each.asname or each.name, f"{node.module}.{each.name}") for each in node.names)


def _change(node: ast.expr, foreign: set[str]) -> str | None:
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        is_of_a_class = ast.unparse(node).startswith("type(") or getattr(node, "attr", "") == "__class__"
        return f"it assigns to {ast.unparse(node)}" if is_of_a_class or _root(node) in foreign else None
    if not isinstance(node, ast.Call):
        return None
    owner, _, function = ast.unparse(node.func).rpartition(".")
    if not owner and function in _SETTERS and node.args:
        # A variable may stand for any module or class, so the built-in functions are allowed on `self` alone.
        is_unknown = function.endswith("attr") and _root(node.args[0]) != "self"
        return (
            f"it calls {function} on {ast.unparse(node.args[0])}"
            if is_unknown or _root(node.args[0]) in foreign
            else None
        )
    if (owner in _TABLES and function in _MUTATORS) or _GLOBAL_HOOK.fullmatch(function):
        return f"it calls {ast.unparse(node.func)}"
    return None


def _root(node: ast.expr) -> str | None:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def main() -> int:
    count = 0
    for path in sorted(PACKAGE.rglob("*.py")):
        for line, what in faults_in(path.read_text(encoding="utf-8"), may_patch=PACKAGE / "runtime" in path.parents):
            print(f"{path.relative_to(PACKAGE.parent)}:{line}: {what}; declare a Patch, and apply it through runtime/")
            count += 1
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
