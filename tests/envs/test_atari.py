from contextlib import closing
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import toys

from noisyrl import UsageError
from noisyrl.envs.episode_recorder import EpisodeSummary
from noisyrl.envs.factory import make_factory
from noisyrl.envs.spaces import Spaces

ale_py = pytest.importorskip("ale_py")

ENV_ID = "ALE/SpaceInvaders-v5"  # three lives, and rewards of 5 and more
FIRE = np.ones(1, np.int64)


@pytest.fixture(scope="module")
def spaces():
    return Spaces.from_sample(make_factory(ENV_ID, {}).sample(), frame_stack=4)


def run_game(envs):
    """Returns the first observation and the result of each step of one game, and the results that end an episode."""
    envs.reset(np.random.SeedSequence(0))
    frames, results = [], []
    while not results or not results[-1].is_game_over[0]:
        frames.append(envs.result.observation["part0"][0].copy())
        results.append(deepcopy(envs.step(FIRE)))
    return frames, results, [result for result in results if result.is_first[0]]


def get_game(result):
    return (result.game_return[0], result.game_length[0]) if result.is_game_over[0] else None


def record_first_episode(spaces, step_cap=None, **kwargs):
    """Return the rewards, observations and endings of one full episode, and the next episode's first frame."""
    with closing(make_factory(ENV_ID, kwargs).batch(spaces, 1, step_cap)) as envs:
        frames, results, endings = run_game(envs)
    rewards = np.concatenate([result.reward for result in results])
    return rewards, np.array(frames, int), endings, endings[-1].observation["part0"][0]


def test_default_preprocessing(spaces):
    (leaf,) = spaces.observations.leaves.values()
    assert (leaf.shape, leaf.dtype, spaces.actions.count, spaces.time_limit) == ((84, 84), "uint8", 6, 27_000)
    for env_id, repeat_probability in [(ENV_ID, 0.25), ("SpaceInvadersNoFrameskip-v4", 0)]:
        options = make_factory(env_id, {})._options
        assert (options["repeat_action_probability"], options["frameskip"]) == (repeat_probability, 4)


def test_returns_are_raw_and_span_all_lives_with_clipping_and_episodic_life(spaces):
    raw_rewards, _, (unclipped_ending,), _ = record_first_episode(spaces, reward_clipping=False)
    clipped_rewards, frames, life_endings, next_frame = record_first_episode(spaces, episodic_life=True)
    assert raw_rewards.max() > 1
    assert clipped_rewards.tolist() == np.sign(raw_rewards).tolist()
    assert [(life.terminated[0], get_game(life)) for life in life_endings] == [
        (True, None),
        (True, None),
        (True, get_game(unclipped_ending)),
    ]
    assert get_game(unclipped_ending) == (raw_rewards.sum(), len(raw_rewards))
    final_frame = life_endings[-1].final_observation["part0"][0]
    assert np.abs(final_frame - frames[-1]).sum() < np.abs(final_frame - frames[0]).sum()
    assert np.abs(next_frame - frames[0]).sum() < np.abs(next_frame - frames[-1]).sum()


@pytest.mark.parametrize("limit", [{"step_cap": 150}, {"max_num_frames_per_episode": 600, "noop_max": 0}])
def test_step_limit_truncates_and_resets(limit, spaces):
    _, frames, (ending,), next_frame = record_first_episode(spaces, **limit)
    assert (ending.terminated[0], ending.truncated[0], ending.game_length[0]) == (False, True, 150)
    assert np.abs(next_frame - frames[0]).sum() < np.abs(ending.final_observation["part0"][0] - frames[0]).sum()


def test_unknown_kwarg_is_rejected():
    with pytest.raises(UsageError, match="Did you mean 'episodic_life'"):
        make_factory(ENV_ID, {"episodic_lives": True})


def test_episodes_depend_only_on_the_seed_and_restart_on_restore(spaces):
    def run_steps(seed):
        envs.reset(np.random.SeedSequence(seed))
        for step in range(45):
            envs.step(np.full(2, 2 + step % 4))
        return envs.result.observation["part0"].copy()

    with closing(make_factory(ENV_ID, {}).batch(spaces, 2)) as envs:
        first, other, repeated = run_steps(1), run_steps(2), run_steps(1)
        assert envs.restore(envs.state_dict()).all()
    assert (first == repeated).all()
    assert (first != other).any()
    assert (first[0] != first[1]).any()


def test_replay_stores_single_frames_and_returns_stacks():
    replay = toys.run_trainer("noisy_dqn", ENV_ID, env__num_envs=2, updates_per_step=1 / 32).updater.replay
    frames = replay.storage.gather(np.array([100]), 1)["obs/part0"]
    assert (frames.shape, frames.dtype) == ((1, 4, 84, 84), np.uint8)
    assert sum(part.nbytes for part in replay.state_dict()["storage"]["observations"]["part0"]) == (192 + 2) * 84 * 84


def test_colour_frames_with_custom_size():
    kwargs = {"grayscale": False, "img_height": 48, "img_width": 40}
    batch = toys.collect_batch(
        toys.build_components("a3c", ENV_ID, env__num_envs=1, env__kwargs=kwargs, train__engine="eager")
    )
    assert batch["obs/part0"].shape == (4, 1, 4, 48, 40, 3)


@pytest.mark.parametrize(
    ("kwargs", "wrappers", "shape"),
    [({"obs_type": "ram"}, [], (128,)), ({}, [{"name": "gymnasium.wrappers:GrayscaleObservation"}], (210, 160))],
)
def test_wrappers_or_obs_type_disable_default_preprocessing(kwargs, wrappers, shape):
    factory = make_factory(ENV_ID, kwargs, wrappers)
    assert (factory.sample().observation.shape, factory.frame_stack) == (shape, 1)


def test_registered_spec_keeps_its_kwargs():
    options = {"game": "pong", "obs_type": "ram", "full_action_space": True}
    gym.register("RamPong-v0", "ale_py.env:AtariEnv", max_episode_steps=100, kwargs=options)
    try:
        sample = make_factory("RamPong-v0", {}).sample()
    finally:
        del gym.registry["RamPong-v0"]
    assert (sample.observation.shape, sample.action_space.n, sample.time_limit) == ((128,), 18, 100)


def run_episode(factory, step_cap=None):
    with closing(factory.batch(Spaces.from_sample(factory.sample()), 1, step_cap)) as envs:
        *_, endings = run_game(envs)
    return len(endings), EpisodeSummary(*get_game(endings[-1]))


def test_life_loss_terminates_only_in_training_and_does_not_reset_the_emulator():
    def make_preprocessing_factory(terminal_on_life_loss):
        options = {"terminal_on_life_loss": terminal_on_life_loss, "screen_size": 42}
        wrapper = {"name": "gymnasium.wrappers:AtariPreprocessing", "kwargs": options}
        return make_factory(ENV_ID, {"frameskip": 1}, [wrapper])

    for plain, episodic in (
        map(make_preprocessing_factory, (False, True)),
        (make_factory(ENV_ID, {"episodic_life": flag}) for flag in (False, True)),
    ):
        _, summary = run_episode(plain)
        assert (run_episode(episodic), run_episode(episodic.for_evaluation())) == ((3, summary), (1, summary))


def test_evaluation_step_limit_overrides_the_emulator_limit():
    assert run_episode(make_factory(ENV_ID, {"max_num_frames_per_episode": 100}).for_evaluation(), 60)[1].length == 60
