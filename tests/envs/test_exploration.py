import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from tensor_toys import make_batch

from noisyrl import to_gymnasium
from noisyrl.envs.exploration import Chain, DeepSea


def run_episode(env, actions):
    env = to_gymnasium(env)
    env.reset(seed=0)
    steps = [env.step(action) for action in actions]
    assert all(env.observation_space.contains(step[0]) for step in steps)
    assert not any(step[2] or step[3] for step in steps[:-1])
    return sum(step[1] for step in steps), *steps[-1][2:]


@pytest.mark.parametrize("env_id", ["noisyrl/DeepSea-v0", "noisyrl/Chain-v0"])
def test_envs_follow_the_gymnasium_api(env_id):
    env = gym.make(env_id).unwrapped
    check_env(env, skip_render_check=True)
    assert env.action_space.n == 2


def test_exactly_one_deep_sea_action_sequence_reaches_the_goal():
    outcomes = [run_episode(DeepSea(6), actions) for actions in itertools.product([0, 1], repeat=6)]
    assert [episode_return for episode_return, *_, info in outcomes if info["treasure"]] == [pytest.approx(0.99)]
    assert sorted(episode_return for episode_return, *_ in outcomes)[-2] == 0
    assert all(terminated and not truncated for _, terminated, truncated, _ in outcomes)


def test_deep_sea_action_mapping_depends_only_on_mapping_seed():
    assert DeepSea(3).right_action.tolist() == [[1, 1, 1], [0, 0, 0], [0, 0, 0]]  # stored runs depend on these
    assert 0.3 < DeepSea().right_action.float().mean() < 0.7
    assert (DeepSea().right_action != DeepSea(mapping_seed=1).right_action).any()


def test_deep_sea_observes_its_cell_and_has_one_terminal_state():
    env = gym.make("noisyrl/DeepSea-v0", size=3)
    for actions, expected in ([1, 0, 0], [4, 8, 9]), ([1, 1, 0], [4, 6, 9]), ([0, 1, 1], [3, 6, 9]):
        assert env.reset() == (0, {})
        assert [env.step(action)[0] for action in actions] == expected


@pytest.mark.parametrize("backend", ["auto", "serial"])
@pytest.mark.parametrize(("step_cap", "expected"), [(None, (11, 19)), (100, (11, 19)), (10, (2, 10))])
def test_a_step_cap_cannot_extend_a_chain_episode(backend, step_cap, expected):
    batch = make_batch("noisyrl/Chain-v0", 1, step_cap, backend=backend)
    while not (result := batch.step(np.array([1]))).is_game_over[0]:
        pass
    assert (result.game_return[0], result.game_length[0]) == expected
    assert (result.terminated[0], result.truncated[0]) == (False, True)


@pytest.mark.parametrize("length", [3, 10, 40])
def test_chain_returns_for_constant_actions(length):
    step_count = length + 9
    assert run_episode(Chain(length), [1] * step_count) == (11, False, True, {})
    assert run_episode(Chain(length), [0] * step_count)[0] == pytest.approx(0.001 * (step_count - 1))
