from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium import spaces
from task_toys import ITEM_SPACE, ORDER_SPACE, Strict

import noisyrl
from noisyrl.algos.dqn import DQN
from noisyrl.envs.composite_actions import make_action_codec
from noisyrl.envs.masks import convert_mask
from noisyrl.envs.spaces import Spaces
from noisyrl.errors import UsageError

pytestmark = pytest.mark.usefixtures("no_curves")

ORDER_CODEC = make_action_codec(ORDER_SPACE)


@noisyrl.register("algorithm", "dqn_with_own_loss")
class OwnLoss(DQN):
    def loss(self, online, target, batch):
        return noisyrl.at_action(online(batch.obs), batch.action).square()


class JointlyMasked(toys.Sampled):
    def action_masks(self):
        return np.arange(100) % 3 == 0


def test_packed_vector_decodes_to_the_nested_action():
    action = ORDER_CODEC.decode([2, 1, 0, -1, 0.5])
    assert (action["amount"].tolist(), action["route"][0], action["route"][1].tolist()) == ([2, -5], 3, [1, -1])
    assert (ORDER_CODEC.kind, ORDER_CODEC.count) == ("mixed", 3 + 2 + 4 + 2)
    batch = ORDER_CODEC.decode_batch(np.float32([[2, 1, 0, -1, 0.5]] * 3))
    assert gym.vector.utils.batch_space(ORDER_SPACE, 3).contains(batch)
    assert batch["amount"][2].tolist() == [2, -5]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ({"route": ([0, 1, 0], ([1, 0], [0, 0, 1, 1]))}, "010100011"),
        ({"amount": None, "route": (None, [1, 0, 0, 0, 1, 1])}, "111100011"),
        ({}, "111111111"),
        (np.int8([0, 1, 0, 1, 0, 0, 0, 1, 1]), "010100011"),
    ],
)
def test_mask_of_each_part(mask, expected):
    assert "".join(map(str, convert_mask(ORDER_CODEC, mask, "mask").astype(int))) == expected


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"rout": None}, r"parts \['amount', 'route'\]"),
        ({"amount": [1, 1]}, r"mask\['amount'\] is .* cannot be masked"),
        ({"route": ([1, 1], None)}, r"mask\['route'\]\[0\] is .* 3 in all"),
    ],
)
def test_invalid_part_mask_is_named(mask, message):
    with pytest.raises(UsageError, match=message):
        convert_mask(ORDER_CODEC, mask, "mask")


@pytest.mark.parametrize(
    ("algorithm", "env", "overrides", "kind"),
    [
        ("dqn", partial(toys.Sampled, action_space=spaces.MultiDiscrete([8, 8])), {}, "discrete"),
        ("dqn", partial(toys.Sampled, action_space=spaces.MultiDiscrete([8, 9])), {}, "factorised"),
        ("ppo", partial(toys.Sampled, action_space=spaces.MultiBinary(200)), {}, "factorised"),
        ("dqn", partial(toys.Sampled, action_space=spaces.MultiBinary(8)), {"env__action_layout": "joint"}, "discrete"),
        ("dqn", partial(JointlyMasked, action_space=spaces.MultiDiscrete([10, 10])), {}, "discrete"),
        ("dqn_with_own_loss", partial(toys.Sampled, action_space=spaces.MultiDiscrete([8, 9])), {}, "discrete"),
        ("td3", partial(toys.Sampled, action_space=spaces.Dict(amount=ORDER_SPACE["amount"])), {}, "continuous"),
    ],
)
def test_choice_of_layout(algorithm, env, overrides, kind):
    run_spaces = toys.build_blueprint(algorithm, env, **overrides)[0].spaces
    assert run_spaces.actions.kind == kind
    assert Spaces.from_json(run_spaces.to_json()).actions == run_spaces.actions


@pytest.mark.parametrize(
    ("algorithm", "space", "overrides", "message"),
    [
        ("dqn", ORDER_SPACE, {}, "mixed. These can: a2c, .*sac"),
        ("dqn_with_own_loss", ITEM_SPACE, {}, "dqn_with_own_loss cannot .* factorised"),
        ("dqn", spaces.MultiBinary(13), {"env__action_layout": "joint"}, "8,192 combinations; the limit"),
        ("dqn", spaces.Discrete(3), {"env__action_layout": "factorised"}, "only to MultiDiscrete"),
        ("ppo", spaces.Dict(note=spaces.Text(5)), {}, r"action\['note'\] is a Text space"),
    ],
)
def test_unsupported_space_is_rejected(algorithm, space, overrides, message):
    with pytest.raises(UsageError, match=message):
        toys.build_blueprint(algorithm, partial(toys.Sampled, action_space=space), **overrides)


def test_stored_weights_keep_their_joint_layout(tmp_path):
    env = partial(toys.Sampled, action_space=spaces.MultiDiscrete([8, 9]))
    run = toys.train(tmp_path, "dqn", env, env__action_layout="joint", train__total_steps=32)
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("  action_layout: joint\n", ""))  # as the first release wrote it
    noisyrl.resume(run, {"train.total_steps": 64}, env=env, progress=False)
    assert len(noisyrl.evaluate(run, 2, env=env).returns) == 2
    child = toys.train(tmp_path / "child", "dqn", env, train__init_from=run.path, train__total_steps=32)
    assert noisyrl.load(child).q_values(env().reset()[0]).shape == (72,)


@pytest.mark.parametrize(
    ("algorithm", "space"), [("ppo", ORDER_SPACE), ("sac", ORDER_SPACE), ("rainbow", ITEM_SPACE), ("pqn", ITEM_SPACE)]
)
def test_masked_run_resumes_exactly_and_its_agent_obeys_masks(tmp_path, algorithm, space):
    run = toys.assert_resumes_exactly(tmp_path, algorithm, partial(Strict, space))
    agent, env = noisyrl.load(run), Strict(space)
    observation, info = env.reset(seed=0)
    for _ in range(3):
        observation, _, _, _, info = env.step(agent.act(observation, info))
        observation, _, _, _, info = env.step(agent.predict(observation, action_masks=info["action_mask"])[0])


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_vector_environment_takes_nested_actions_and_masks(tmp_path, mode):
    def make_envs(num_envs):
        return gym.vector.SyncVectorEnv([Strict] * num_envs, autoreset_mode=mode)

    assert set(toys.train(tmp_path, "ppo", make_envs).episodes["length"]) == {7}
