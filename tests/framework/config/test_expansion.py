import tracemalloc
from itertools import pairwise

import pytest

from noisyrl import UsageError
from noisyrl.framework.config.resolve import load_config

LONG_STRING = "x" * 200_000
OVERSIZED_KWARGS = {
    "strings": [f"a: {LONG_STRING}", *(f"{new}: {f'${{env.kwargs.{old}}}' * 3}" for old, new in pairwise("abcdef"))],
    "relative keys": [f"a: {LONG_STRING}", "b: ${.a}${.a}"],
    "lists": [f"a: {[0] * 600}", *(f"{new}: {[f'${{env.kwargs.{old}}}'] * 5}" for old, new in pairwise("abcd"))],
    "through an interpolation": [f"a: [{LONG_STRING[:99_000]}]", "b: ${.a}", "c: ${.b[0]}${.b.0}"],
    "aliases of a string": [f"a: &a {LONG_STRING}", f"b: [{'*a, ' * 5000}]"],
    "aliases of an interpolation": ["a: &a ${train.seed}", f"b: [{'*a, ' * 5000}]"],
    "one long value": [f"a: {'${' * 10}{LONG_STRING}{'}' * 10}"],
    "a cycle": ["a: ${env.kwargs}"],
}


@pytest.mark.parametrize("name", OVERSIZED_KWARGS)
def test_oversized_expansion_is_rejected_with_bounded_memory(tmp_path, name):
    load_config("dqn")  # keeps imports out of the measurement
    (file := tmp_path / "a.yaml").write_text(
        "extends: dqn\nenv.id: a\nenv.kwargs:\n  " + "\n  ".join(OVERSIZED_KWARGS[name])
    )
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"at most|refers to itself"):
            load_config(file)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_expansion_limit_applies_across_layers():
    source = {"extends": "dqn", "env.id": "a", "env.kwargs": {"a": LONG_STRING, "b": "${env.kwargs.a}"}}
    assert load_config(source).env.kwargs["b"] == LONG_STRING
    with pytest.raises(UsageError, match="interpolations may expand to at most 256 KiB"):
        load_config(source, ["env.kwargs.c=${env.kwargs.b}"])


@pytest.mark.parametrize("key", ["eval.episodes", "train.threads"])
def test_excessive_count_is_rejected(key):
    with pytest.raises(UsageError, match=f"{key} must be at least . and at most"):
        load_config("dqn", [f"{key}=1e9"])
