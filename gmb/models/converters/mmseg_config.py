"""Read the settings in an MMSegmentation config, which is Python source, without running it."""

import ast
from collections.abc import Iterator
from typing import Any

MAX_CONFIG_LENGTH = 1_000_000


def parse_mmseg_config(text: str) -> dict[str, Any]:
    """Return the top-level assignments. A value that is not a literal or a `dict(...)` stays as source text."""
    if len(text) > MAX_CONFIG_LENGTH:
        raise ValueError(f"it is longer than {MAX_CONFIG_LENGTH:,} characters")
    try:
        return {
            target.id: _parse_value(statement.value)
            for statement in ast.parse(text).body
            if isinstance(statement, ast.Assign)
            for target in statement.targets
            if isinstance(target, ast.Name)
        }
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"it is not valid Python ({error})") from error


def _parse_value(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _parse_value(keyword.value) for keyword in keywords}
        case ast.Call(func=ast.Name(id="dict"), args=[ast.Dict() as literal], keywords=[]):
            return _parse_value(literal)
        case ast.Dict(keys=keys, values=values):
            return {str(_parse_value(key)): _parse_value(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_parse_value(item) for item in items]
    try:
        return ast.literal_eval(node)
    except ValueError, TypeError:
        return ast.unparse(node)


def iter_type_names(config: Any) -> Iterator[str]:
    """Yield the value of every `type` key, at any depth."""
    if isinstance(config, dict):
        if "type" in config:
            yield str(config["type"])
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from iter_type_names(item)
