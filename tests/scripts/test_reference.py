import subprocess
import sys

import command_reference
import pytest

PRINT_HELP_SCRIPT = """
import sys
from noisyrl.scripts.cli import main

for name in sys.argv[1:]:
    main([name, "--help"])
sys.exit(" ".join({"torch", "ray", "matplotlib", "pandas", "gymnasium", "optuna"} & sys.modules.keys()) or 0)
"""


def test_reference_page_matches_the_command_definitions():
    page = command_reference.PAGE.read_text(encoding="utf-8")
    assert page == command_reference.render_page(), "Run: python tests/support/command_reference.py"


@pytest.mark.parametrize("name", command_reference.COMMANDS)
def test_command_help_has_an_example(name, cli):
    result = cli(name, "--help")
    assert result.status == 0
    assert f"noisyrl {name}" in result.out.partition("Example")[2]


def test_command_help_imports_no_heavy_dependencies():
    result = subprocess.run(
        [sys.executable, "-c", PRINT_HELP_SCRIPT, *command_reference.COMMANDS], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("Usage: noisyrl") == len(command_reference.COMMANDS)
