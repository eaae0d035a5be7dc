import importlib.util
import keyword
import re
import shlex
import sys
from pathlib import Path
from string import Template

from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.scripts.cli import run_command

_TEMPLATES = Path(__file__).with_name("templates")
_RESERVED_MODULE_NAMES = ("setup", "conftest", "sitecustomize", "usercustomize")  # run by pip, pytest or Python


def command(name: str, /, *, out: Path | None = None) -> None:
    """Generate a working algorithm plugin, with a preset, a test and a pyproject.toml.

    Example: `noisyrl new my_dqn`

    Args:
        name: The name of the algorithm and of its module, such as my_dqn.
        out: A new or empty directory. The default is NAME.
    """
    substitutions = {"name": name, "Name": name.title().replace("_", "")}
    _validate_plugin_name(name, substitutions["Name"])
    directory = (out or Path(name)).expanduser()
    try:
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise UsageError(f"{directory} exists and is not an empty directory. Choose another --out.")
        directory.mkdir(parents=True, exist_ok=True)
        for template in sorted(_TEMPLATES.glob("*.template")):
            with (directory / template.stem.replace("NAME", name)).open("x", encoding="utf-8") as file:
                file.write(Template(template.read_text(encoding="utf-8")).substitute(substitutions))
            print(f"Wrote {file.name}")
    except OSError as error:
        raise UsageError(f"Cannot write to {directory}: {error.strerror}.") from None
    next_commands = {
        f"noisyrl train {name}.yaml": "trains it on CartPole",
        f"noisyrl check {name}.yaml": "runs the checks, as pytest does",
        "pip install --editable .": f"makes `noisyrl train {name}` work anywhere",
    }
    print(f"\nThe loss is in {name}.py. Next:\n  cd {shlex.quote(str(directory))}")
    for next_command, purpose in next_commands.items():
        print(f"  {next_command:<{max(map(len, next_commands))}}  # {purpose}")


def _validate_plugin_name(name: str, class_name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        raise UsageError(f"Invalid plugin name '{name}'. Use lower-case words joined by underscores, as in my_dqn.")
    if keyword.iskeyword(name) or keyword.iskeyword(class_name) or name in _RESERVED_MODULE_NAMES:
        raise UsageError(f"The plugin name '{name}' is reserved by Python or its tools. Choose another name.")
    if name in registry.list_names("algorithm"):
        raise UsageError(f"The algorithm name '{name}' is already registered. Choose another.")
    if name in sys.stdlib_module_names or _is_importable(name):
        raise UsageError(f"A plugin named '{name}' would shadow the module of that name. Choose another.")


def _is_importable(name: str) -> bool:
    """Ignores the directory ./`name`, which Python treats as a namespace package even if it is empty."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is not None:
        return spec is not None
    return any(Path(location).resolve() != Path(name).resolve() for location in spec.submodule_search_locations or ())


if __name__ == "__main__":
    run_command("new")
