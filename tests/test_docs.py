"""Runs the code in the README and the docs, with shortened training runs.

A page's blocks run in order, in a separate directory. test_packaging.py runs the tutorial unmodified.
"""

import re
import shlex
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import pytest
from pages import CODE_BLOCK_PATTERN, PAGES, ROOT, TUTORIAL, parse_file_name, read_code_blocks, read_page

from noisyrl.framework import registry
from noisyrl.framework.conformance import tasks
from noisyrl.framework.experiments import plans
from noisyrl.framework.launch import launch
from noisyrl.framework.reports import curves
from noisyrl.framework.user_code.plugins import import_plugins

SHORT_RUN_STEPS = 256


def is_make_target(arguments):
    return re.search(rf"^{re.escape(arguments[0])}:", (ROOT / "Makefile").read_text(), re.MULTILINE)


def is_project_install(arguments):
    return arguments == ["install", "."]


def is_benchmark(arguments):
    return arguments[0].startswith("benchmarks/") and (ROOT / arguments[0]).is_file()


# Programs that are not run, each with a check of its arguments.
STATIC_CHECKS = {
    "make": is_make_target,  # its targets install packages, run these tests, or measure for minutes
    "pip": is_project_install,  # it needs the network; test_packaging.py builds the wheel
    "python": is_benchmark,  # a benchmark measures for minutes
}


@pytest.fixture
def short_runs(monkeypatch, request):
    """Resolve each config as written in the page, then shorten it."""
    open_session = launch._open_session

    def open_short_session(config, env, checkpoint, *arguments):
        if not config.env.id.startswith(tasks.__name__):  # `noisyrl check` sizes its own runs, which must learn
            shorten_config(config, checkpoint.weights["step"] if checkpoint else 0)
        if config.runtime.workers:
            request.getfixturevalue("ray")
        return open_session(config, env, checkpoint, *arguments)

    def resolve_short_plan(*arguments, resolve=plans._resolve_cell_config):
        config = resolve(*arguments)
        shorten_config(config, 0)  # a comparison checks each run against its plan
        return config

    monkeypatch.setattr(launch, "_open_session", open_short_session)
    monkeypatch.setattr(plans, "_resolve_cell_config", resolve_short_plan)
    monkeypatch.setattr(curves, "save_curves", lambda run, file: None)


def shorten_config(config, start_step):
    config.train.total_steps, config.train.engine = start_step + SHORT_RUN_STEPS, "eager"
    config.eval.episodes, config.eval.max_episode_steps = min(config.eval.episodes, 2), 20
    if config.runtime.workers:  # each actor, an evaluator too, takes seconds to import torch
        config.runtime.workers, config.eval.episodes = 1, 0
    config.algo.rollout_steps = min(config.algo.rollout_steps, 16)
    if hasattr(config.algo, "learning_starts"):
        config.algo.learning_starts = SHORT_RUN_STEPS - 16


@pytest.fixture
def script_module(tmp_path, monkeypatch, unload_modules):
    """A user's script module, in a directory with the examples. Its components are unregistered afterwards."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    module = ModuleType("user_script")
    module.__file__ = str(tmp_path / "user_script.py")
    sys.modules[module.__name__] = module
    yield module
    for components in registry._registered.values():
        for name, component in list(components.items()):
            if str(tmp_path) in str(getattr(sys.modules.get(component.__module__), "__file__", "")):
                del components[name]


def run_command(line, cli):
    program, *arguments = shlex.split(line, comments=True)
    if program == "noisyrl":
        result = cli(*arguments)
        assert result.status == 0, f"{line}\n{result.out}{result.err}"
    else:
        assert program in STATIC_CHECKS, f"No static check for the command: {line}"
        assert STATIC_CHECKS[program](arguments), line


def run_block(language, code, script_module, cli):
    file_name = parse_file_name(code)
    file = Path(file_name or f"block.{language}")
    file.write_text(code, encoding="utf-8")
    if language == "sh":
        for line in filter(None, code.replace("\\\n", " ").splitlines()):
            run_command(line, cli)
    elif language == "yaml":
        run_command(f"noisyrl train {file}", cli)
    elif language == "python" and file_name:
        import_plugins([str(file)])
    elif language == "python":
        exec(compile(code, file, "exec"), vars(script_module))
    else:
        assert language == "toml", f"Unsupported code block language: {language}."
        assert tomllib.loads(code)


@pytest.mark.parametrize("name", [name for name in PAGES if read_code_blocks(name) and name != TUTORIAL])
def test_code_blocks_run(name, script_module, short_runs, cli):
    for language, code in read_code_blocks(name):
        run_block(language, code, script_module, cli)


def iterate_links():
    """Yield the page name, target file and anchor of each relative link."""
    for name in [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md"]:
        page = ROOT / name
        for target in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", CODE_BLOCK_PATTERN.sub("", read_page(name))):
            path, _, heading = target.partition("#")
            yield name, page.parent / path if path else page, heading


def read_anchors(file):
    titles = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", file.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_relative_links_resolve():
    links = [link for link in iterate_links() if link[1].parent.name != "curves"]
    assert links
    assert [
        (name, file, heading)
        for name, file, heading in links
        if not file.exists() or (heading and heading not in read_anchors(file))
    ] == []


def test_each_algorithms_page_shows_its_measured_curve():
    curve_files = {name: file for name, file, _ in iterate_links() if file.parent.name == "curves" and file.is_file()}
    pages = [name for name, page in PAGES.items() if page.parent.name == "algorithms" and page.stem != "README"]
    assert [name for name in pages if name not in curve_files or curve_files[name].stem != PAGES[name].stem] == []
