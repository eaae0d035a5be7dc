"""Arrays and tuples in the kwargs of environments and wrappers."""

import pickle

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from tiny_runs import resume, train

import noisyrl
from noisyrl import UsageError
from noisyrl.framework.blueprint import make_env_factory
from noisyrl.framework.config.kwargs import decode_kwargs
from noisyrl.framework.config.resolve import load_config, to_yaml
from noisyrl.framework.experiments.cells import make_cells
from noisyrl.framework.runs.identity import format_qualified_name
from noisyrl.framework.tuning.space import read_searches

ARRAYS = {
    "int8": np.array([[1, -2], [3, 4]], np.int8),
    "uint64": np.array([2**64 - 1], np.uint64),
    "float32": np.array([0.1, 1e-30], np.float32),
    "bool": np.array([True, False]),
    "zero dimensions": np.array(1.5),
    "empty": np.zeros((0, 3), np.float16),
    "not finite": np.array([np.nan, -np.inf]),
    "complex": np.array([1 + 2j]),
    "text": np.array(["${a}", "b"]),
    "structured": np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]),
    "large": np.arange(20_000, dtype=np.int16).reshape(100, 200).T,
}


def write_and_decode(config, directory):
    (file := directory / "written.yaml").write_text(to_yaml(config), encoding="utf-8")
    reloaded = load_config(file)
    assert reloaded == config
    return decode_kwargs(reloaded.env.kwargs, [vars(wrapper) for wrapper in reloaded.env.wrappers])


@pytest.mark.parametrize("name", ARRAYS)
def test_array_round_trips_through_config_yaml(tmp_path, name):
    wrappers = [{"name": "a:B", "kwargs": {"bounds": ARRAYS[name]}}]
    config = load_config("dqn", {"env": {"kwargs": {"nested": {1: [ARRAYS[name]]}}, "wrappers": wrappers}})
    kwargs, (wrapper,) = write_and_decode(config, tmp_path)
    for actual in (kwargs["nested"][1][0], wrapper["kwargs"]["bounds"]):
        assert (actual.dtype, actual.shape) == (ARRAYS[name].dtype, ARRAYS[name].shape)
        assert actual.tobytes() == ARRAYS[name].tobytes()


def test_tuples_are_preserved_in_kwargs_only(tmp_path):
    expected = {"goal": (1, (2, 3)), "walls": [(0, 0), ()], "size": [4, 4]}
    config = load_config("dqn", {"env.kwargs": expected, "algo.hidden": np.array([8, 4]), "recorders": ()})
    assert write_and_decode(config, tmp_path)[0] == expected
    assert (config.algo.hidden, config.recorders) == ([8, 4], [])


class PriceEnv(CartPoleEnv):
    def __init__(self, prices):
        super().__init__()
        self.price = float((prices + prices).sum() / prices.itemsize)

    def step(self, action):
        return super().step(action)[0], self.price, True, False, {}


def test_arrays_reach_constructors_after_resume_and_pickling(tmp_path, no_curves):
    wrapper = {"name": "gymnasium.wrappers:ClipReward", "kwargs": {"min_reward": np.array(-np.inf), "max_reward": 9}}
    overrides = {"env.kwargs.prices": np.array([3, 4], np.int16), "env.wrappers": [wrapper], "train.total_steps": 16}
    run = resume(train(tmp_path, overrides, env=PriceEnv), {"train.total_steps": 32}, env=PriceEnv)
    assert run.episodes["return"].tolist() == [7] * 32
    factory = make_env_factory(noisyrl.load(run, trust=True).config, lambda prices: gym.Wrapper(PriceEnv(prices)))
    assert pickle.loads(cloudpickle.dumps(factory)).make().unwrapped.price == 7


def test_sweep_preserves_arrays_and_search_accepts_a_tuple():
    cells = make_cells(["dqn"], (), {"env.kwargs.goal": [np.array([1, 2]), (3, 4)]}, trust=False)
    goals = [decode_kwargs({"goal": cell.layers[-1].values["env.kwargs.goal"]}, [])[0]["goal"] for cell in cells]
    assert list(map(type, goals)) == [np.ndarray, tuple]
    assert [format_qualified_name("Maze", cell.swept) for cell in cells] == ["Maze goal=[1,2]", "Maze goal=[3,4]"]
    assert read_searches({"env.kwargs.size": (3, 5)}, None)[0].values == {"env.kwargs.size": [3, 5]}


@pytest.mark.parametrize(
    "value",
    [
        np.array([{}, None]),
        {"$array": [1.5], "dtype": "int8"},
        {"$array": [300], "dtype": "int8"},
        {"$array": [[1], [2, 3]]},
        {"$array": [1], "shape": [1]},
        {"$npy": "AAAA"},
        {"$tuple": 3},
    ],
    ids=str,
)
def test_undecodable_value_is_rejected_with_its_key(value):
    with pytest.raises(UsageError, match=r"env\.kwargs\.grid"):
        make_env_factory(load_config("dqn", {"env.kwargs.grid": value}))
