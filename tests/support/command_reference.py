"""Generates docs/reference.md from the command definitions. Run this file after changing a command."""

import importlib
import inspect
import re
from pathlib import Path
from typing import get_args

from cyclopts import App

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "reference.md"
COMMANDS = sorted(file.stem for file in ROOT.glob("scripts/*.py") if file.stem not in ("__init__", "cli"))
INTRODUCTION = """\
# Commands

`python tests/support/command_reference.py` generates this page from the commands, and a test checks that it is current.
`noisyrl COMMAND --help` shows the same text. The exit status is 2 for invalid input, and 1 for a failed run.

The keys of `key=value` overrides are in [Config](config.md), and those under `algo` in
[Algorithms](algorithms/README.md).
"""


def render_section(name):
    command = importlib.import_module(f"noisyrl.scripts.{name}").command
    description = inspect.getdoc(command).partition("\n\nArgs:")[0]
    rows = list(map(render_row, App(default_command=command).assemble_argument_collection(parse_docstring=True)))
    table = ["", "| Argument | Default | Description |", "|---|---|---|", *rows] if rows else []
    return "\n".join([f"## noisyrl {name}", "", description, *table, ""])


def render_row(argument):
    field = argument.field_info
    name = argument.name if field.kind is field.KEYWORD_ONLY else field.name.upper()
    if field.kind is field.VAR_POSITIONAL:
        name, default = f"{name} ...", ""
    elif field.default is field.empty:
        default = "required"
    else:
        default = "" if field.default is None or field.default is False or field.default == () else f"`{field.default}`"
    choices = [f"`{choice}`" for choice in get_args(argument.hint) if isinstance(choice, str)]
    help_text = re.sub(r"\s+", " ", argument.parameter.help).replace("|", r"\|")
    if choices:
        help_text += f" One of {', '.join(choices)}."
    return f"| `{name}` | {default} | {help_text} |"


def render_page():
    return "\n".join([INTRODUCTION, *map(render_section, COMMANDS)])


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
