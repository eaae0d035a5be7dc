import math
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys

from noisyrl import UsageError
from noisyrl.envs.cartpole import CartPoleBatch
from noisyrl.envs.factory import make_factory
from noisyrl.envs.info import InfoAccumulator, InfoKey
from noisyrl.envs.spaces import Spaces


def accumulate_info(infos, *fields):
    accumulator = InfoAccumulator([InfoKey(*fields)], 2)
    for info in infos:
        accumulator.add_step(0, info)
        accumulator.add_step(1, {fields[0]: 100})
    return accumulator.finish_game(0)[fields[0]]


def collect_episodes(factory, keys, env_count=1, episode_count=1, action=1):
    spaces, episodes = Spaces.from_sample(factory.sample()), []
    with closing(factory.batch(spaces, env_count)) as envs:
        envs.track_info(InfoAccumulator(keys, env_count))
        envs.reset(np.random.SeedSequence(0))
        while len(episodes) < episode_count:
            result = envs.step(np.full(env_count, action))
            for index in np.flatnonzero(result.is_game_over):
                info = {key: values[index] for key, values in result.game_info.items()}
                episodes.append(
                    SimpleNamespace(score=result.game_return[index], length=result.game_length[index], info=info)
                )
    return envs, episodes


@pytest.mark.parametrize(("reduce", "value"), [("last", 3), ("sum", 12), ("mean", 4), ("max", 7), ("min", 2)])
def test_reduction_skips_steps_without_the_key(reduce, value):
    assert accumulate_info([{"a": 2}, {}, {"a": 7}, {"a": 3}, {"a": None}], "a", reduce, 50) == value


@pytest.mark.parametrize("value", [True, np.True_, 1, np.uint8(1), np.float32(1), np.ones(1), torch.tensor(1.0)])
def test_any_scalar_type_is_accepted(value):
    total = accumulate_info([{"a": value}] * 300, "a", "sum")
    assert (total, type(total)) == (300, float)


@pytest.mark.parametrize("info", [{"a": {"b": {"c": 4}}}, {"a.b.c": 4}, {"a": {"b.c": 4}}, {"a": 1, "a.b": {"c": 4}}])
def test_dotted_key_matches_nested_or_literal_keys(info):
    assert accumulate_info([info], "a.b.c") == 4


@pytest.mark.parametrize("value", ["1.5", [1], np.ones(2), np.array("1"), {"text": "x"}, 1j])
def test_non_numeric_value_error_lists_the_numeric_keys(value):
    with pytest.raises(UsageError, match=r"'a' is a \w+, not one number or flag\. It reports these numbers: b, c\.d\."):
        accumulate_info([{"a": value, "b": 1, "c": {"d": 2}}], "a")


def test_missing_key_yields_the_default_or_nan_with_one_warning(caplog):
    assert accumulate_info([{}], "a", "mean", 0.5) == 0.5
    assert not caplog.records
    accumulator = InfoAccumulator([InfoKey("a")], 2)
    accumulator.add_step(0, {"a": 1})
    first, *others = (accumulator.finish_game(0)["a"] for _ in range(3))
    assert first == 1
    assert all(map(math.isnan, others))
    (message,) = toys.get_log_messages(caplog)
    assert "{key: a, default: 0}" in message


@pytest.mark.parametrize(("reduce", "value"), [("max", math.nan), ("min", math.nan), ("sum", math.inf)])
def test_non_finite_value_yields_nan_and_a_warning(caplog, reduce, value):
    assert math.isnan(accumulate_info([{"a": 1}, {"a": value}, {"a": 2}], "a", reduce, 0))
    assert "NaN or infinity for 'a'" in caplog.text


def test_accumulation_spans_lives_and_includes_wrapper_keys():
    wrappers = [{"name": "toys:EpisodicLife"}, {"name": "gymnasium.wrappers:RecordEpisodeStatistics"}]
    keys = [InfoKey("episode.l", "sum"), InfoKey("episode.r", "max")]
    _, episodes = collect_episodes(make_factory(toys.Counter, {}, wrappers), keys, episode_count=2)
    assert [episode.info for episode in episodes] == [{"episode.l": 2 + 2 + 1, "episode.r": 3 + 4}] * 2


def test_native_cartpole_reports_defaults():
    envs, episodes = collect_episodes(make_factory("CartPole-v1", {}), [InfoKey("a", default=2)], env_count=8)
    assert isinstance(envs, CartPoleBatch)
    assert episodes[0].info == {"a": 2}


def test_atari_info_does_not_leak_from_the_next_episode():
    pytest.importorskip("ale_py")
    factory = make_factory("ALE/Breakout-v5", {"noop_max": 1, "episodic_life": True})
    _, episodes = collect_episodes(factory, [InfoKey("lives"), InfoKey("episode_frame_number", "max")], episode_count=2)
    for episode in episodes:
        assert episode.info["lives"] == 1  # of five
        assert episode.info["episode_frame_number"] == pytest.approx(4 * episode.length, abs=8)


def test_key_validation_waits_for_a_game_of_each_environment():
    accumulator = InfoAccumulator([InfoKey("a")], 2, validates_keys=True)
    for _ in range(5):
        accumulator.add_step(0, {"b": 1})
        accumulator.finish_game(0)
    with pytest.raises(UsageError, match=r"reported no 'a' in the first episodes\. It reports these numbers: b\."):
        accumulator.finish_game(1)


def test_key_validation_does_not_wait_for_an_endless_episode():
    accumulator = InfoAccumulator([InfoKey("a")], 1, validates_keys=True)
    for _ in range(9_999):
        accumulator.add_step(0, {})
    with pytest.raises(UsageError, match="reported no 'a'"):
        accumulator.add_step(0, {})
