import subprocess
import sys
from collections import OrderedDict

import pytest
from torch import nn

from noisyrl.framework.user_code.modules import classify_module, is_user_class
from noisyrl.framework.user_code.plugins import find_user_file


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("framework", "noisyrl noisyrl.framework.registry noisyrl.envs.spaces"),
        ("algorithm", "noisyrl.algos noisyrl.algos.dqn"),
        ("library", "torch.nn numpy gymnasium.envs json builtins"),
        ("installed", "pytest yaml.not_imported"),
        ("local", f"__main__ __mp_main__ noisyrl_absent {__name__}"),
    ],
)
def test_classify_module(kind, names):
    assert set(map(classify_module, names.split())) == {kind}


def test_class_from_exec_is_a_user_class():
    exec("class Layer(Module): pass", namespace := {"Module": nn.Module})
    assert namespace["Layer"].__module__ == "builtins"
    assert [is_user_class(cls) for cls in (namespace["Layer"], nn.Linear, OrderedDict)] == [True, False, False]


def test_find_user_files_in_a_directory_imports_nothing(tmp_path):
    (tmp_path / "custom").mkdir()
    for name in ("custom/__init__.py", "json.py", "yaml.py", "noisyrl.py"):
        (tmp_path / name).write_text("raise SystemExit")
    names = ["custom.inner", "a.py", "json", "yaml", "noisyrl", "__main__", "absent"]
    files = {name: file for name in names if (file := find_user_file(name, tmp_path))}
    assert files == {"custom.inner": tmp_path / "custom/__init__.py", "a.py": tmp_path / "a.py"}


def test_user_code_package_does_not_import_torch():
    program = "import sys; from noisyrl.framework.user_code import outline, transfer; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
