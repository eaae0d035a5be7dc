import re
from importlib.metadata import distribution
from pathlib import Path

import pytest
import yaml

from noisyrl.framework.config.fields import iterate_settings
from noisyrl.framework.config.presets import list_presets
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.config.schema import Config

ROOT = Path(__file__).parents[3]
DOCS = ROOT / "docs"
INDEX = DOCS / "algorithms/README.md"
INSTALLED = distribution("noisyrl").entry_points.select(group="noisyrl.plugins").names
ALGORITHMS = sorted(name for name in INSTALLED if "." not in name and name != "baseline")  # the rest do not learn


@pytest.fixture(scope="module")
def defaults():
    return {name: {entry.key: entry.value for entry in iterate_settings(load_config(name))} for name in ALGORITHMS}


def read_page(page):
    return page.read_text(encoding="utf-8")


def parse_rows(text):
    """Returns the second cell of each table row that begins with a key."""
    return dict(re.findall(r"^\| `([\w.]+)` \|([^|]*)\|", text, re.MULTILINE))


def parse_defaults(cells):
    return {key: yaml.safe_load(cell.strip("` ")) for key, cell in cells.items() if re.fullmatch(" `[^`]*` ", cell)}


def parse_inherited_rows(page):
    """Merges a page's rows over those of its base page."""
    base = re.search(r"^Builds on \[`\w+`\]\((\w+\.md)\)", read_page(page), re.MULTILINE)
    return (parse_inherited_rows(page.with_name(base[1])) if base else parse_rows(read_page(INDEX))) | parse_rows(
        read_page(page)
    )


def test_config_page_lists_every_non_algo_key_with_its_default():
    cells = parse_rows(read_page(DOCS / "config.md").partition("\n## Keys\n")[2])
    actual = {entry.key: entry.value for entry in iterate_settings(Config()) if not entry.key.startswith("algo.")}
    assert cells.keys() == actual.keys() | {"extends"}
    assert len(parse_defaults(cells)) > 20
    assert parse_defaults(cells).items() <= actual.items()


def test_each_algorithm_has_a_page_and_an_index_row():
    assert sorted(page.stem for page in INDEX.parent.glob("*.md") if page != INDEX) == ALGORITHMS
    assert sorted(re.findall(r"^\| \[`(\w+)`\]\(\1\.md\)", read_page(INDEX), re.MULTILINE)) == ALGORITHMS


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_keys_and_defaults_are_documented(name, defaults):
    page = INDEX.with_name(f"{name}.md")
    expected = {key: value for key, value in defaults[name].items() if key.startswith("algo.") and key != "algo.name"}
    documented = parse_defaults(parse_inherited_rows(page))
    assert {key: documented.get(key, "undocumented") for key in expected} == expected
    assert parse_defaults(parse_rows(read_page(page))).items() <= defaults[name].items()


def test_each_page_lists_its_presets():
    listed = {
        preset: name
        for name in ALGORITHMS
        for preset in re.findall(
            r"`(\w+/\w+)`", read_page(INDEX.with_name(f"{name}.md")).partition("\n## Presets\n")[2]
        )
    }
    assert listed == {preset: load_config(preset).algo.name for preset in list_presets()}


def test_docs_mention_no_unknown_key(defaults):
    keys = {"eval.env", "algo.function", *(key for values in defaults.values() for key in values)}
    sections = "|".join({key.partition(".")[0] for key in keys} - {"schedules", "recorder_kwargs"})
    unknown = {}
    for page in [ROOT / "README.md", *DOCS.rglob("*.md")]:
        prose = re.sub(
            r"^```.*?^```", "", read_page(page), flags=re.MULTILINE | re.DOTALL
        )  # test_docs.py runs the code
        # Neither a page, such as plugins.md, nor a class, such as components.policy.Policy, is a key.
        mentioned = re.findall(rf"(?<![\w./])(?:{sections})\.(?!md\b)[a-z_0-9]++(?!\.[A-Z])", prose)
        unknown |= dict.fromkeys(set(mentioned) - keys, page.name)
    assert not unknown


def test_migration_overrides_are_valid_and_differ_from_defaults(defaults):
    table = read_page(DOCS / "migrating.md").partition("\n| Algorithm | Overrides |\n")[2]
    cases = re.findall(r"^\| (`.*`) \| `(.*)` \|$", table, re.MULTILINE)
    assert cases
    for names, overrides in cases:
        for name in re.findall(r"\w+", names):
            values = {entry.key: entry.value for entry in iterate_settings(load_config(name, overrides.split()))}
            changed = {key for key, value in values.items() if value != defaults[name][key]}
            assert changed == {override.partition("=")[0] for override in overrides.split()}
