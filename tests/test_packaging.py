import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from installing import OFFLINE, run_module
from pages import ROOT, TUTORIAL, parse_file_name, read_code_blocks

PACKAGE_DIRECTORIES = ("framework", "algos", "envs", "presets", "scripts")
PACKAGED_SUFFIXES = (".py", ".yaml", ".template")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("wheel") / "source"  # a copy, because a build writes into its source tree
    for directory in (*PACKAGE_DIRECTORIES, "src"):
        shutil.copytree(ROOT / directory, source / directory, True, shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run_module("build", "--wheel", "--no-isolation", "--outdir", source.parent, source, cwd=source.parent)
    (wheel_path,) = source.parent.glob("*.whl")
    return wheel_path


def test_wheel_contains_exactly_the_modules_presets_and_templates(wheel):
    files = [
        file
        for directory in PACKAGE_DIRECTORIES
        for file in (ROOT / directory).rglob("*")
        if file.suffix in PACKAGED_SUFFIXES
    ]
    expected = {f"noisyrl/{file.relative_to(ROOT).as_posix()}" for file in files}
    expected |= {f"noisyrl/{file.name}" for file in (ROOT / "src/noisyrl").glob("*.py")} | {"noisyrl/py.typed"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_tutorial_works_from_the_installed_wheel(wheel, tmp_path):
    site, directory = tmp_path / "site", tmp_path / "work"
    run_module("pip", "install", *OFFLINE, "--target", site, wheel)
    directory.mkdir()
    variables = os.environ | {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    def run_command(*command):
        process = subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    assert Path(run_command(sys.executable, "-c", "import noisyrl; print(noisyrl.__file__)")).is_relative_to(site)
    output = ""
    for language, code in read_code_blocks(TUTORIAL)[1:]:  # the first one installs
        if name := parse_file_name(code):
            (directory / name).write_text(code)
        else:
            output += run_command(*(["sh", "-ec"] if language == "sh" else [sys.executable, "-c"]), code)

    assert int(re.search(r"Caught (\d+) of 100", output)[1]) > 70  # a random policy catches 14
    runs = pd.read_csv(directory / "runs/all/runs.csv")
    assert (len(runs), set(runs["status"])) == (21, {"finished"})
    assert "<video" in (directory / "runs/all/report.html").read_text()
    assert (directory / "catches.pdf").read_bytes().startswith(b"%PDF")
    agent, rule = (json.loads((directory / f"{name}.json").read_text()) for name in ("agent", "rule"))
    assert agent["mean_return"] > 0.8 * rule["mean_return"] > 0
