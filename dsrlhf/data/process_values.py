"""Which globals of a module are a process's own: made from the clock, the rank, a fresh name or a key."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_CALL = re.compile(
    r"(time|monotonic|perf_counter)(_ns)?|now|utcnow|today|strftime|(local|gm|c|asc)time|uuid[147]|token_(hex|urlsafe)"
    r"|urandom|getpid|gethostname|mk[ds]temp|(Named)?Temporary(File|Directory)|get_rank|current_device"
)
_UNSEEDED_CALL = re.compile(r"Random|RandomState|default_rng")
_VARIABLE = re.compile(r"(LOCAL_)?RANK|HOSTNAME|SLURM_\w+|HF_TOKEN|[A-Z_\d]*(API_KEY|API_TOKEN|SECRET|PASSWORD)")


@cache
def _names_of_process(source: bytes) -> frozenset[str]:
    """With those that are made from them. NAME() is a function or a class whose result would be one."""
    tree = ast.parse(source)
    imported = {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    statements = [(names - imported, node) for names, node in _bindings(tree.body)]
    found: set[str] = set()
    while more := {name for names, node in statements if not names <= found and _draws(node, found) for name in names}:
        found |= more
    return frozenset(found)


def is_of_process(name: str, namespace: dict[str, object]) -> bool:
    try:
        return name in _names_of_process(Path(str(namespace.get("__file__"))).read_bytes())
    except (OSError, SyntaxError, ValueError):  # it has no source
        return False


def _bindings(nodes: list[ast.stmt]) -> Iterator[tuple[set[str], ast.AST]]:
    """The globals that each statement sets, and what it makes them from."""
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}, node
        elif isinstance(node, ast.FunctionDef):
            yield {f"{node.name}()"}, node
        elif isinstance(node, ast.ClassDef):
            built = (part for part in node.body if getattr(part, "name", "__init__").endswith("_init__"))
            yield from (({f"{node.name}()"}, part) for part in built)
        else:  # such as `if` and `try`
            for block in ("body", "handlers", "orelse", "finalbody"):
                yield from _bindings(getattr(node, block, []))


def _draws(tree: ast.AST, known: set[str]) -> bool:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            is_unseeded = _UNSEEDED_CALL.fullmatch(called) and not (node.args or node.keywords)
            if _CALL.fullmatch(called) or is_unseeded or f"{called}()" in known:
                return True
        if isinstance(node, ast.Name) and node.id in known:
            return True
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and _VARIABLE.fullmatch(node.value):
            return True
    return False
