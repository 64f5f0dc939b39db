"""A config as plain data: the text that runs and exports store, read without running it."""

import ast
from contextlib import suppress
from keyword import iskeyword
from pathlib import Path
from typing import Any

import numpy as np

from mmplda.errors import UserError

_PARSE_ERRORS = (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError)


class _CallsToLiterals(ast.NodeTransformer):
    """Turns calls of ``dict`` and ``range`` into literals."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name == "range":
            return ast.Constant(range(*map(ast.literal_eval, node.args)))  # type: ignore[arg-type]
        if name == "dict" and not node.args:
            keys: list[Any] = [kwarg.arg and ast.Constant(kwarg.arg) for kwarg in node.keywords]
            return ast.Dict(keys, [kwarg.value for kwarg in node.keywords])
        return node.args[0] if name == "dict" and len(node.args + node.keywords) == 1 else node


def parse_settings(text: str | bytes, origin: Path | str) -> dict:
    """Returns the literal assignments in ``text``. Raises ``UserError`` for other statements."""
    settings, line = {}, 1
    try:
        statement: Any
        for statement in ast.parse(text).body:
            line, (name,) = statement.lineno, statement.targets
            settings[name.id] = ast.literal_eval(_CallsToLiterals().visit(statement.value))
    except _PARSE_ERRORS as error:
        raise UserError(
            f"{origin} is read as data and never run, so it may only assign plain values. "
            f"The statement at line {getattr(error, 'lineno', None) or line} does not."
        ) from error
    return settings


def _format_value(value: Any, indent: str) -> str:
    """Returns ``value`` as Python source. mmengine's printer does not escape dict keys."""
    inner = f"{indent}    "
    if isinstance(value, dict):
        value = dict(sorted(value.items(), key=lambda item: str(item[0])))
        if all(
            isinstance(k, str) and k.isascii() and k.isidentifier() and not iskeyword(k)
            for k in value
        ):
            items = ",".join(f"\n{inner}{k}={_format_value(v, inner)}" for k, v in value.items())
            return f"dict({items})"
        items = ",".join(f"\n{inner}{k!r}: {_format_value(v, inner)}" for k, v in value.items())
        return "{" + items + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(_format_value(item, inner) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    return repr(value.item() if isinstance(value, np.generic) else value)


def format_settings(settings: dict) -> str:
    """Returns source text that yields ``settings``, whether parsed as data or executed."""
    lines = []
    for key, value in settings.items():
        # mmengine would substitute a '{{...}}' in a user's path or class name when reading.
        lines.append(f"{key}={_format_value(value, '')}\n".replace("{{", r"\x7b\x7b"))
        with suppress(UserError):
            if parse_settings(lines[-1], key) == {key: value}:
                continue
        raise UserError(
            f"{key} must hold plain values only: text, finite numbers, lists and dicts."
        )
    return "".join(lines)
