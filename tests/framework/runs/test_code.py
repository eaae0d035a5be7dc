import warnings

from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.runs.code import compute_code_hashes


def test_hashing_a_package_emits_no_syntax_warnings(tmp_path, monkeypatch, unload_modules):
    package = tmp_path / "legacy_envs"
    package.mkdir()
    (package / "__init__.py").write_text("import gymnasium\nclass Env(gymnasium.Env): pass\n")
    (package / "unused.py").write_text("import legacy_rules\nPATTERN = '\\d'\n")
    (tmp_path / "legacy_rules.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        hashes = compute_code_hashes(load_config("dqn", {"env.id": "legacy_envs:Env"}))
    assert [str(warning.message) for warning in caught] == []
    assert {"legacy_envs", "legacy_rules"} <= hashes.keys()
