"""Finds out whether any loaded code reads a config key. The source is parsed, and never run."""

import ast
import linecache
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_READ_NO_CONFIG = {*sys.stdlib_module_names, "d2_ddp_guard", "torch", "torchvision", "numpy", "scipy", "sympy", "PIL"}
_ROOT = re.compile(r"(?i)cfg|conf|^_?c$")


def is_read(key: str, real_keys: Sequence[str]) -> bool:
    """True if loaded code seems to read `key`, or an `add_*_config` function declares it.

    `real_keys` are the known keys with the same last part. A read of one of those does not count.
    """
    *sections, name = key.split(".")
    real_sections = {each.split(".")[-2] if "." in each else "cfg" for each in real_keys}
    for owner in (owner for tree in _sources_with(name, sections) for owner in _owners(tree, name)):
        is_a_config = bool(_ROOT.search(owner))
        is_its_section = sections[-1] in (owner, *owner.split("_")) if sections else is_a_config
        # A section may be held in a variable of any name, and few other objects have attributes in capitals.
        if is_its_section or (name.isupper() and owner not in real_sections) or (is_a_config and not real_keys):
            return True
    return False


def _sources_with(name: str, sections: Sequence[str]) -> list[ast.AST]:
    """Returns the syntax trees of loaded modules and notebook cells that mention `name` and may use a config."""
    # A notebook's cells have no file.
    texts = ["".join(entry[2]) for entry in list(linecache.cache.values()) if len(entry) == 4 and entry[1] is None]
    for module_name, module in list(sys.modules.items()):
        is_core = module_name.startswith("detectron2.") and not module_name.startswith("detectron2.projects.")
        if not is_core and module_name.partition(".")[0] not in _READ_NO_CONFIG:
            with suppress(Exception):  # no module, no file, or no text
                if (path := object.__getattribute__(module, "__dict__")["__file__"]).endswith(".py"):
                    texts.append(Path(path).read_text(encoding="utf-8"))
    trees: list[ast.AST] = []
    for text in texts:
        if name in text and any(word in text for word in ("cfg", "detectron2", *sections[-1:])):
            with suppress(SyntaxError, ValueError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                trees.append(ast.parse(text))
    return trees


def _owners(tree: ast.AST, name: str) -> Iterator[str]:
    """Yields the last name of each expression from which `name` is read, such as "MODEL" for `cfg.MODEL.name`.

    If that name is an alias, as after `m = cfg.MODEL`, the name that it was assigned from is yielded too.
    """
    aliases = [
        (_last_name(node.targets[0]), _last_name(node.value))
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and isinstance(node.value, (ast.Attribute, ast.Subscript))
    ]
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    declared = {node for each in functions if re.fullmatch(r"add_\w*config\w*", each.name) for node in ast.walk(each)}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, key, use) | ast.Subscript(owner, ast.Constant(key), use):
                is_use = isinstance(use, ast.Load) or node in declared
            case ast.Call(ast.Attribute(owner, "get"), [ast.Constant(key), *_]):
                is_use = True
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(key), *_]):
                is_use = True
            case _:
                continue
        if is_use and key == name:
            yield (held_as := _last_name(owner))
            yield from (source for alias, source in aliases if alias == held_as)


def _last_name(expression: ast.expr) -> str:
    return str(re.findall(r"\w+", f"_ {ast.unparse(expression)}")[-1])
