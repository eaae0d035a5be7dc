import importlib
import json
import sys

import pytest

from noisyrl import UsageError
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.user_code.plugins import hash_files, import_plugins

pytestmark = pytest.mark.usefixtures("unload_modules")


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, text=""):
        file = tmp_path / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
        return str(file)

    return write_file


def test_file_runs_once_and_can_import_its_sibling(write_file, capsys):
    write_file("sibling.py", "WORD = 'ran'")
    plugin = write_file("custom.py", "import sibling\nprint(sibling.WORD)")
    import_plugins([plugin, plugin])
    importlib.import_module("custom")
    assert capsys.readouterr().out == "ran\n"


def test_import_error_names_file_and_line_and_fixed_file_loads(write_file):
    with pytest.raises(UsageError, match=r"custom\.py failed at line 2: ZeroDivisionError"):
        import_plugins([write_file("custom.py", "\n1 / 0")])
    import_plugins([write_file("custom.py", "VALUE = 1")])
    assert sys.modules["custom"].VALUE == 1


def test_system_exit_is_an_import_error(write_file):
    with pytest.raises(UsageError, match=r"custom\.py failed at line 1: SystemExit"):
        import_plugins([write_file("custom.py", "raise SystemExit")])


@pytest.mark.parametrize(
    ("plugin", "cause"), [("missing.py", "no file missing.py"), ("missing", "No module named 'missing'")]
)
def test_missing_plugin_is_named(plugin, cause):
    with pytest.raises(UsageError, match=cause):
        import_plugins([plugin])


def test_module_name_resolves_to_the_last_imported_file(write_file):
    one, two = write_file("one/custom.py", "VALUE = 1"), write_file("two/custom.py", "VALUE = 2")
    for plugin, value in [(one, 1), (two, 2), (one, 1)]:
        import_plugins([plugin])
        assert value == importlib.import_module("custom").VALUE


def test_file_never_shadows_an_installed_module(write_file, capsys):
    plugin = write_file("json.py", "print('ran')")
    import_plugins([plugin])
    assert capsys.readouterr().out == "ran\n"
    assert sys.modules["json"] is json
    with pytest.raises(UsageError, match=r"Rename .*json\.py"):
        load_config("dqn", {"env.id": f"{plugin}:Env"})


def test_hash_depends_on_content_not_path(write_file):
    first = hash_files([write_file("one/custom.py", "a = 1")])
    assert first == hash_files([write_file("two/custom.py", "a = 1")])
    assert first != hash_files([write_file("one/custom.py", "a = 2")])


def test_package_hash_covers_its_modules(write_file):
    package = write_file("package/__init__.py")
    write_file("package/inner.py", "a = 1")
    first = hash_files([package])
    write_file("package/inner.py", "a = 2")
    assert first != hash_files([package])
