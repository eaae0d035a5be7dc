"""Installs a package with pip, offline, into a separate directory."""

import os
import shutil
import subprocess
import sys

OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]


def pip_install(package, directory):
    """Return the directory to add to `sys.path`. Build from a copy, since a build writes into its source tree."""
    source = shutil.copytree(package, directory / "source", ignore=shutil.ignore_patterns("build", "*.egg-info"))
    run_module("pip", "install", *OFFLINE, "--target", directory / "site-packages", source)
    return directory / "site-packages"


def run_module(module, *arguments, path=None, cwd=None):
    """Return the stdout of `python -m module`, and assert that it succeeds."""
    python_path = os.pathsep.join(str(entry) for entry in (path, os.environ.get("PYTHONPATH")) if entry)
    command = [sys.executable, "-m", module, *arguments]
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | {"PYTHONPATH": python_path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
