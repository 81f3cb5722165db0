"""What the source of an environment's class says about how it is meant to be used."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any


def returns_a_tuple(function: Callable[..., Any]) -> bool:
    annotation = inspect.signature(function).return_annotation
    if "tuple" in str(annotation).lower() or hasattr(annotation, "_fields"):  # a named one
        return True
    return any(isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple) for node in _nodes(function))


@lru_cache(maxsize=1)
def reset_moves_on(reset: Callable[..., Any] | None) -> bool:
    """Whether `reset` goes on from the instance's last, as by `self.count += 1`. TRL resets one again and again."""
    fresh: set[str] = set()
    for node in sorted(_nodes(reset), key=lambda node: getattr(node, "lineno", 0)):
        match node:
            case (
                ast.AugAssign(target=moved)
                | ast.Call(func=ast.Name(id="next"), args=[moved, *_])
                | ast.Call(func=ast.Attribute(value=moved, attr="pop" | "popleft" | "popitem"))
            ):
                if _attributes(moved) - fresh:
                    return True
            case ast.Assign(targets=targets, value=value):
                assigned = {name for target in targets for name in _attributes(target)}
                if isinstance(value, ast.BinOp) and assigned & _attributes(value) - fresh:
                    return True
                fresh |= assigned
    return False


def names_read_in_turns(kind: type) -> set[str]:
    """The globals that its tools, `step` and `get_reward` name."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    of_turns = (method for name, method in methods if not name.startswith("_") and name != "reset")
    return {node.id for method in of_turns for node in _nodes(method) if isinstance(node, ast.Name)}


def _attributes(expression: ast.AST) -> set[str]:
    """Those of `self` in it."""
    found = (node for node in ast.walk(expression) if isinstance(node, ast.Attribute))
    return {node.attr for node in found if isinstance(node.value, ast.Name) and node.value.id == "self"}


def _nodes(function: Any) -> Iterator[ast.AST]:
    with suppress(OSError, TypeError, SyntaxError):  # it has no source
        yield from ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
