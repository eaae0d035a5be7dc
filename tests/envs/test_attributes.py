"""State that persists across episodes is restored exactly on resume, or a warning names it."""

import copy
import itertools
import json
import random
import zlib
from collections import Counter, defaultdict, deque
from enum import Enum
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_runs import assert_same_run, load_checkpoint_part

import noisyrl
from noisyrl.envs.attributes import AttributeTracker

pytestmark = pytest.mark.usefixtures("no_curves")
EAGER = {"train__engine": "eager"}


class CurriculumWrapper(gym.RewardWrapper):
    """`reset` increments `episode_count`, which determines the episode length."""

    def __init__(self, env):
        super().__init__(env)
        self.episode_count, self.recent_rewards = 0, deque(maxlen=3)

    def reset(self, **options):
        self.episode_count += 1
        self.env.unwrapped.length = 2 + self.episode_count % 4
        return self.env.reset(**options)

    def reward(self, reward):
        self.recent_rewards.append(reward)
        return sum(self.recent_rewards)


class CustomRngEnv(toys.Counter):
    """Ignores the reset seed, so replaying an episode's actions cannot restore its state."""

    def __init__(self):
        super().__init__(7)
        self.generator = np.random.default_rng(0)

    def get_observation(self):
        return self.generator.normal(size=2)

    def get_info(self):
        return {"time": self.time}

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, observation[0], *rest


class SimulatorEnv(toys.Counter):
    """Holds an opaque handle, so its attributes alone cannot restore an episode."""

    def __init__(self):
        super().__init__()
        self.simulator = object()


class StateDictWrapper(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.counter = itertools.count()

    def reward(self, reward):
        return next(self.counter) % 7

    def state_dict(self):
        self.counter = itertools.count(count := next(self.counter))
        return {"count": count}

    def load_state_dict(self, state):
        self.counter = itertools.count(state["count"])


LEVELS = [np.array([length]) for length in (2, 3, 7)]


class RandomLevelEnv(toys.Counter):
    def reset(self, **options):
        result = super().reset(**options)
        self.level = LEVELS[self.np_random.integers(3)]
        self.length = int(self.level[0])
        return result


def make_bonus_grid():
    wrappers = pytest.importorskip("minigrid.wrappers")
    env = gym.make("MiniGrid-Empty-5x5-v0", max_steps=6)
    return wrappers.ImgObsWrapper(wrappers.ActionBonus(wrappers.PositionBonus(env)))


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        (lambda: gym.wrappers.NormalizeReward(toys.Counter()), {}),
        (lambda: gym.wrappers.NormalizeReward(gym.make("CartPole-v1")), {}),
        (lambda: CurriculumWrapper(toys.Counter()), {}),
        (lambda: CurriculumWrapper(SimulatorEnv()), {}),
        (lambda: StateDictWrapper(toys.Counter()), {}),
        (CustomRngEnv, {"env__info_keys": [{"key": "time", "reduce": "sum"}]}),
        (make_bonus_grid, {}),
        (lambda: gym.wrappers.RecordEpisodeStatistics(RandomLevelEnv()), {}),
    ],
)
def test_resumed_run_equals_uninterrupted_run(env, overrides, tmp_path, caplog):
    toys.assert_resumes_exactly(tmp_path, "dqn", env, **EAGER | overrides)
    assert [message for message in toys.get_log_messages(caplog) if "restore" in message] == []
    assert [level[0] for level in LEVELS] == [2, 3, 7]


@pytest.mark.parametrize("env", [CustomRngEnv, lambda: CurriculumWrapper(SimulatorEnv()), "CartPole-v1"])
def test_resumed_evaluations_equal_uninterrupted_evaluations(env, tmp_path):
    overrides = EAGER | {"train__schedule_steps": 192, "eval__every_steps": 48, "eval__episodes": 9}
    uninterrupted = toys.train(tmp_path / "uninterrupted", "dqn", env, **overrides)
    resumed = toys.train(tmp_path / "resumed", "dqn", env, train__total_steps=96, **overrides)
    noisyrl.resume(resumed, {"train.total_steps": 192}, env=None if isinstance(env, str) else env, progress=False)
    assert_same_run(uninterrupted, resumed, tables=["evals"])


class IteratorWrapper(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.counter = itertools.count()

    def reward(self, reward):
        return next(self.counter)


class ClassStateWrapper(gym.RewardWrapper):
    step_count = 0

    def reward(self, reward):
        ClassStateWrapper.step_count += 1
        return ClassStateWrapper.step_count


@pytest.mark.parametrize(
    ("wrapper", "name"),
    [(IteratorWrapper, "IteratorWrapper.counter"), (ClassStateWrapper, "ClassStateWrapper.step_count")],
)
def test_warning_names_unrestorable_state(wrapper, name, tmp_path, caplog):
    def make_env():
        return wrapper(toys.Counter())

    noisyrl.resume(toys.train(tmp_path, "dqn", make_env, **EAGER), {"train.total_steps": 240}, env=make_env)
    assert f"not exact, because this state of the environment cannot be restored: {name}." in caplog.text


def test_constants_secrets_and_handles_are_not_saved(tmp_path):
    class ClientEnv(toys.Counter):
        def __init__(self):
            super().__init__()
            self.address = "first constant"

        def reset(self, **options):
            self.access_token = self.last_message = f"changing {options['seed']}"
            self.headers = {"api_key": f"secret {options['seed']}"}
            return super().reset(**options)

    ((_, collector),) = load_checkpoint_part(toys.train(tmp_path, "dqn", ClientEnv, **EAGER), part="training")[
        "collectors"
    ]
    saved = zlib.decompress(collector["collector"]["envs"]["instances"]).decode()
    assert (saved.count("changing"), "secret" in saved, "first constant" in saved) == (2 * 4, False, False)


def test_changed_kwarg_overrides_the_saved_value(tmp_path):
    class GrowingLengthEnv(toys.Counter):
        def reset(self, **options):
            self.length += 1
            return super().reset(**options)

    run = toys.train(tmp_path, "dqn", GrowingLengthEnv, env__kwargs={"length": 1}, **EAGER)
    noisyrl.resume(run, {"train.total_steps": 400, "env.kwargs.length": 30}, env=GrowingLengthEnv, progress=False)
    assert run.episodes["length"].iloc[-1] > 30


KEYS = st.integers() | st.text("abc") | st.tuples(st.integers(), st.booleans())
ARRAYS = st.builds(np.array, st.lists(st.integers(0, 9)), st.sampled_from(["uint8", "float32", "bool"]))
VALUES = st.recursive(
    st.none() | KEYS | st.floats() | ARRAYS | st.builds(np.float32, st.integers(0, 9)) | st.sets(KEYS),
    lambda inner: (
        st.lists(inner) | st.dictionaries(KEYS, inner) | st.tuples(inner, inner) | st.builds(deque, st.lists(inner))
    ),
    max_leaves=8,
)


def save_and_load(mutate, **initial_attributes):
    """Save an environment after `mutate` changes `initial_attributes`, and load that state into a new one."""
    source, target = toys.Counter(), toys.Counter()
    for env in (source, target):
        vars(env).update(copy.deepcopy(initial_attributes))
    source_tracker, target_tracker = AttributeTracker([source]), AttributeTracker([target])
    mutate(source)
    unrestored = target_tracker.load_state_dict(json.loads(json.dumps(source_tracker.state_dict(None))))
    return source, target, unrestored


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(initial=VALUES, saved=VALUES)
def test_plain_data_is_restored_over_any_initial_value(initial, saved):
    _, target, unrestored = save_and_load(lambda env: setattr(env, "value", saved), value=initial)
    assert (unrestored, type(target.value)) == ([], type(saved))
    np.testing.assert_equal(describe_data(target.value), describe_data(saved))


def describe_data(value):
    if isinstance(value, list | tuple | deque):
        return [type(value), *map(describe_data, value)]
    return (
        {key: describe_data(item) for key, item in value.items()} if isinstance(value, dict) else [type(value), value]
    )


class Stage(Enum):
    EASY, HARD = 1, 2


def test_generators_tensors_and_containers_keep_their_types():
    def mutate(env):
        env.parts.generators = [np.random.default_rng(2), np.random.RandomState(2), random.Random(2)]
        env.parts.weights += 1 / 3
        env.stage, env.counts, env.visits = Stage.HARD, Counter("aab"), defaultdict(list, a=[1])

    source, target, unrestored = save_and_load(mutate, parts=SimpleNamespace(weights=torch.ones(2)), stage=Stage.EASY)
    assert (unrestored, target.stage, target.counts["z"], target.visits["z"]) == ([], Stage.HARD, 0, [])
    assert torch.equal(target.parts.weights, source.parts.weights)
    assert [rng.random() for rng in target.parts.generators] == [rng.random() for rng in source.parts.generators]


def test_rebinding_preserves_the_previous_object_and_aliases():
    def mutate(env):
        env.level, env.row = env.levels[1], env.table[1]
        env.level["visits"] = 5

    levels = [{"visits": 0}, {"visits": 1}]
    _, target, unrestored = save_and_load(mutate, levels=levels, level=levels[0], table=np.eye(2))
    assert (unrestored, target.levels) == ([], [{"visits": 0}, {"visits": 5}])
    assert target.level is target.levels[1]
    target.row += 1
    assert target.table.tolist() == [[1, 0], [1, 2]]


@pytest.mark.parametrize(
    ("initial", "mutate"),
    [
        ({"port": 1}, lambda env: setattr(env, "port", 2)),
        ({"choose": min}, lambda env: setattr(env, "choose", max)),
        ({"table": pd.DataFrame({"stock": range(100)})}, lambda env: env.table.iloc.__setitem__((50, 0), -1)),
        ({"levels": None}, lambda env: setattr(env, "levels", itertools.cycle([1, 2]))),
    ],
)
def test_unrestorable_attributes_are_reported(initial, mutate):
    assert save_and_load(mutate, **initial)[2] == [f"Counter.{name}" for name in initial]
