"""A script's outline changes if and only if the code that it uses is edited."""

import ast
import linecache
import sys
from pathlib import Path
from types import ModuleType

import pytest

from noisyrl.framework.user_code.outline import Outline
from noisyrl.framework.user_code.syntax import describe_code

SCRIPT = '''
import functools
import math
from abc import ABC
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

PRICES = [1.0, 10.0, 100.0]
WINDOW = slice(0, 2)
length = 9
double, triple = lambda x: 2 * x, lambda x: 3 * x
make_scale = lambda factor: lambda x: factor * x
scale = make_scale(4)


class Mode(Enum):
    EASY = 1


class Point(NamedTuple):
    x: int = 6


@dataclass(order=True)
class Rules:
    limit: int = 5
    bonuses: list = field(default_factory=lambda: [7])


@functools.cache
def compute_fee(count):
    return math.floor(count + 11)


class Shop(ABC):
    length: int = 3

    def __init__(self):
        self.stock = 12

    @functools.cached_property
    def discount(self):
        return 13

    def step(self, action: int) -> float:
        """Sells."""
        total = sum(PRICES[:1]) + sum(PRICES[WINDOW]) + self.length  # a comment
        if action in {"buy", "hold"}:
            total -= compute_fee(Rules().limit)
        return scale(double(total)) * Mode.EASY.value + Point().x


def unused():
    return 0
'''
EDITS = [
    ("PRICES[:1]", "PRICES[:3]"),
    ("slice(0, 2)", "slice(0, 3)"),
    ("100.0", "200.0"),
    ("total -=", "total +="),
    ('"hold"', '"sell"'),
    ("2 * x", "5 * x"),
    ("double(total)", "triple(total)"),
    ("factor * x", "factor + x"),
    ("make_scale(4)", "make_scale(5)"),
    ("EASY = 1", "EASY = 2"),
    ("x: int = 6", "x: int = 7"),
    ("limit: int = 5", "limit: int = 6"),
    ("[7]", "[8]"),
    ("count + 11", "count + 12"),
    ("stock = 12", "stock = 13"),
    ("return 13", "return 14"),
    ("length: int = 3", "length: int = 4"),
]
IRRELEVANT_EDITS = [
    ("@dataclass", "\n\n@dataclass"),
    ("import math\n", "import math\n\n\n"),
    ("# a comment", "# another"),
    ('"""Sells."""', '"""Sells\n        things."""'),
    ("sum(PRICES[:1])", "sum(\n            PRICES[:1],\n        )"),
    ("action: int", "action: object"),
    ("return 0", "return 1"),
    ("3 * x", "30 * x"),
    ("length = 9", "length = 10"),  # only an attribute of that name is used
]


@pytest.fixture
def run_script(tmp_path_factory, monkeypatch):
    def run(source, has_file=True):
        file = tmp_path_factory.mktemp("script") / "script.py"
        if has_file:
            file.write_text(source)
        monkeypatch.setitem(sys.modules, "script", module := ModuleType("script"))
        describe_code.cache_clear()
        exec(compile(source, file, "exec"), vars(module))
        return module

    return run


@pytest.mark.parametrize("has_file", [True, False])
@pytest.mark.parametrize(("old", "new"), EDITS)
def test_edit_changes_the_outline(run_script, old, new, has_file):
    first, same, edited = (
        Outline(run_script(source, has_file).Shop).text for source in (SCRIPT, SCRIPT, SCRIPT.replace(old, new))
    )
    assert first == same != edited


@pytest.mark.parametrize(("old", "new"), IRRELEVANT_EDITS)
def test_formatting_and_unused_code_leave_the_outline_unchanged(run_script, old, new):
    assert SCRIPT.count(old) == 1
    assert Outline(run_script(SCRIPT).Shop).text == Outline(run_script(SCRIPT.replace(old, new)).Shop).text


def test_code_description_is_independent_of_python_version(run_script):
    """Stored hashes are computed from this text, so it must stay the same under every Python."""
    function = run_script("def get_first(items: list):\n    return items[:1]\n").get_first
    arguments = ("arguments", [("args", [("arg", [("arg", "items")])])])
    index = ("Slice", [("upper", ("Constant", [("value", 1)]))])
    result = ("Subscript", [("slice", index), ("value", ("Name", [("id", "items")]))])
    assert describe_code(function.__code__) == repr([False, arguments, [("Return", [("value", result)])]])


def test_editing_the_file_does_not_change_the_outline_of_loaded_code(run_script):
    edited_source = SCRIPT.replace("total -=", "total +=")
    edited = Outline(run_script(edited_source).Shop).text
    running = run_script(SCRIPT).Shop
    Path(running.step.__code__.co_filename).write_text(edited_source)
    assert Outline(running).text != edited


def test_notebook_cell_and_script_have_equal_outlines(run_script, monkeypatch):
    expected = Outline(run_script(SCRIPT).Shop).text
    describe_code.cache_clear()
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(SCRIPT), None, SCRIPT.splitlines(keepends=True), "<cell 1>"))
    monkeypatch.setitem(sys.modules, "script", notebook := ModuleType("script"))
    for statement in ast.parse(SCRIPT).body:
        exec(compile(ast.Module([statement], []), "<cell 1>", "exec"), vars(notebook))
    assert Outline(notebook.Shop).text == expected
