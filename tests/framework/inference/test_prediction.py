import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium import spaces

import noisyrl
from noisyrl import UsageError

pytestmark = pytest.mark.usefixtures("no_curves")

DICT_SPACE = spaces.Dict(goal=spaces.Discrete(4, start=2), image=spaces.Box(0, 255, (8, 8, 3), np.uint8))
TUPLE_SPACE = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))])
ASYMMETRIC_BOX = spaces.Box(np.float32([[1], [-8]]), np.float32([[1.5], [-2]]))
CASES = {
    "vector": ("noisy_dqn", toys.Sampled, {}),
    "dict": ("ppo", lambda: toys.Sampled(DICT_SPACE, spaces.MultiDiscrete([2, 3], start=[1, -1])), {}),
    "tuple": ("td3", lambda: toys.Sampled(TUPLE_SPACE, ASYMMETRIC_BOX), {}),
    "table": ("q_learning", toys.DiscreteBandit, {"epsilon_end": 0.5}),
    "stacked": ("sac", lambda: toys.Sampled(action_space=ASYMMETRIC_BOX), {"env__frame_stack": 3}),
    "masked": ("dqn", toys.Masked, {"epsilon_end": 1.0}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("noisyrl.framework.reports.curves.save_curves", lambda run, file: None)
        return {
            case: toys.train(tmp_path_factory.mktemp(case), algorithm, make_env, train__engine="eager", **overrides)
            for case, (algorithm, make_env, overrides) in CASES.items()
        }


def make_env_creators(case):
    """Returns creators of three environments with different episode lengths."""
    return [lambda limit=limit: gym.wrappers.TimeLimit(CASES[case][1](), limit) for limit in (2, 3, 5)]


@pytest.mark.parametrize("case", CASES)
def test_batched_and_single_predictions_match_act(runs, case):
    agent, actors = noisyrl.load(runs[case]), [noisyrl.load(runs[case]) for _ in range(3)]
    envs = gym.vector.SyncVectorEnv(make_env_creators(case), autoreset_mode="SameStep")
    (observations, info), starts, state, single_state, all_actions = (
        envs.reset(seed=0),
        np.ones(3, bool),
        None,
        None,
        [],
    )
    for _ in range(20):
        actions, state = agent.predict(observations, state, starts, deterministic=True, action_masks=info)
        assert envs.action_space.contains(actions)
        rows = list(gym.vector.utils.iterate(envs.observation_space, observations))
        masks = info.get("action_mask", [None] * 3)
        for actor, start, row, mask, action in zip(actors, starts, rows, masks, actions, strict=True):
            if start:
                actor.reset()
            np.testing.assert_allclose(action, actor.act(row, mask), atol=1e-4)
        single_action, single_state = agent.predict(rows[2], single_state, starts[2:], True, masks[2])
        assert envs.single_action_space.contains(single_action)
        np.testing.assert_allclose(single_action, actions[2], atol=1e-4)
        observations, _, terminated, truncated, info = envs.step(actions)
        starts = terminated | truncated
        all_actions += list(actions)
    assert len(np.unique(all_actions, axis=0)) > 1
    assert (state is not None) == (case == "stacked")


def test_the_state_alone_holds_the_frames(runs):
    agent, (first, second, other) = noisyrl.load(runs["stacked"]), np.float32([[1, 2], [3, 4], [-5, 6]])
    _, state = agent.predict(first, deterministic=True)
    agent.predict(other, deterministic=True)
    _, (frames,) = agent.predict(second, state, deterministic=True)
    assert frames.tolist() == [[[1, 2], [1, 2], [3, 4]]]
    assert state[0].tolist() == [[[1, 2]] * 3]


@pytest.mark.parametrize("case", ["vector", "dict", "tuple", "table", "stacked"])
def test_only_deterministic_predictions_repeat(runs, case):
    agent, env = noisyrl.load(runs[case]), CASES[case][1]()
    observation, _ = env.reset(seed=1)
    for deterministic in (True, False):
        actions = [agent.predict(observation, deterministic=deterministic)[0] for _ in range(100)]
        assert all(map(env.action_space.contains, actions))
        assert (len(np.unique(actions, axis=0)) == 1) == deterministic


def test_sampled_actions_respect_each_rows_mask(runs):
    agent, masked_actions = noisyrl.load(runs["masked"]), np.arange(300) % 3
    actions, _ = agent.predict(np.zeros((300, 2)), action_masks=np.arange(3) != masked_actions[:, None])
    assert set(zip(masked_actions, actions, strict=True)) == {(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)}


@pytest.mark.parametrize(
    ("case", "observation", "options", "message"),
    [
        ("vector", np.zeros((4, 3)), {}, r"shape \(4, 3\)"),
        ("vector", np.zeros((0, 2)), {}, r"shape \(0, 2\)"),
        ("vector", np.zeros(3), {}, r"shape \(3,\)"),
        ("vector", (np.zeros(2), {}), {}, "expected numbers"),
        ("vector", [[0, 0], [0, np.nan]], {}, "is nan"),
        ("vector", np.zeros((4, 2)), {"episode_start": [True]}, "needs 4 flags"),
        ("vector", np.zeros(2), {"action_masks": [1, 1, 0]}, "without action masks"),
        ("masked", np.zeros((2, 2)), {"action_masks": [[1, 1, 0]]}, "needs 2 masks"),
        ("table", [0, 3], {}, "outside the observation space"),
        ("dict", {"goal": [2, 3]}, {}, "goal|image"),
        ("dict", {"goal": [2, 3], "image": np.zeros((3, 8, 8, 3))}, {}, r"\['image'\] has shape"),
        ("stacked", np.zeros((2, 2)), {"state": (np.zeros((1, 3, 2)),)}, "state must be"),
    ],
)
def test_invalid_input_is_rejected(runs, case, observation, options, message):
    with pytest.raises(UsageError, match=message):
        noisyrl.load(runs[case]).predict(observation, **options)


@pytest.mark.parametrize("case", ["vector", "dict", "table", "stacked"])
def test_stable_baselines_evaluate_policy_matches_act(runs, case):
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv

    class ActionAsReward(gym.Wrapper):
        def step(self, action):
            observation, _, *rest = self.env.step(action)
            return observation, float(np.sum(action)), *rest

    agent, creators = (
        noisyrl.load(runs[case]),
        [lambda make_env=make_env: ActionAsReward(make_env()) for make_env in make_env_creators(case)],
    )
    expected = []
    for seed, env in enumerate(make_env() for make_env in creators):
        for episode in range(4):
            (observation, _), total, is_done = env.reset(seed=None if episode else seed), 0.0, False
            agent.reset()
            while not is_done:
                observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
                total, is_done = total + reward, terminated or truncated
            expected.append(total)
    envs = DummyVecEnv(creators)
    envs.seed(0)
    returns, _ = evaluate_policy(agent, envs, n_eval_episodes=12, return_episode_rewards=True, warn=False)
    np.testing.assert_allclose(sorted(returns), sorted(expected), atol=1e-3)
