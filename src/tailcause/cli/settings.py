"""Defaults for a command's options, from a TOML file. Flags and the environment come first."""

import sys
from pathlib import Path

import typer

from tailcause.model.errors import InputError


def load(context: typer.Context, path: Path | None) -> Path | None:
    """Keys are the long flags without their dashes, such as `slo-ms`."""
    if path is None:
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML ({error}); fix that line.") from None
    options = {
        max(o.opts, key=len).lstrip("-"): o for o in context.command.params if o.name != "config"
    }
    context.default_map = {}
    for key, value in values.items():
        option = options.get(key.replace("_", "-"))
        if option is None or isinstance(value, dict):
            raise InputError(f"{path} has no setting {key!r}; use {', '.join(options)}.")
        texts = [str(item) for item in (value if isinstance(value, list) else [value])]
        if not option.multiple and len(texts) != 1:
            raise InputError(f"{path}: {key} takes one value; remove the list.")
        context.default_map[str(option.name)] = texts if option.multiple else texts[0]
    return path
