import json

import numpy as np
import onnxruntime
import pytest
import toys
from gymnasium import spaces
from task_toys import ORDER_SPACE, Strict
from tiny_runs import make_settings, train

import noisyrl
from noisyrl.envs.composite_actions import encode_action, make_action_codec
from noisyrl.errors import UsageError

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.mark.parametrize(
    "space", [ORDER_SPACE, spaces.MultiDiscrete([3, 4], start=[1, -2]), spaces.Box(0, 9, (2,), int)]
)
def test_encoding_inverts_decoding(space):
    codec = make_action_codec(space)
    space.seed(0)
    for action in (space.sample() for _ in range(20)):
        decoded = codec.decode(encode_action(codec, action).tolist())
        np.testing.assert_allclose(spaces.flatten(space, decoded), spaces.flatten(space, action), rtol=1e-6)


def test_baseline_runs_the_agents_episodes(tmp_path):
    run = train(tmp_path / "run")
    score = noisyrl.evaluate(run, 9, seed=3)
    assert noisyrl.evaluate(run, 9, seed=3, baseline=noisyrl.load(run).act).returns == score.returns
    assert noisyrl.evaluate(run, 9, seed=3, baseline=lambda state: int(state[2] + state[3] > 0)).mean_return > 400
    with pytest.raises(UsageError, match=r"returned 2\. Expected action to be within"):
        noisyrl.evaluate(run, baseline=lambda state: 2)


def test_comparison_includes_a_function(tmp_path):
    def follow_pole(state):
        return int(state[2] + state[3] > 0)

    comparison = noisyrl.compare("dqn", follow_pole, overrides=make_settings(), seeds=2, out=tmp_path, progress=False)
    scores = comparison.runs.groupby("agent")["score"]
    assert (scores.min()["follow_pole"] > 300, scores.max()["dqn"] < 300) == (True, True)
    assert comparison.runs["task"].nunique() == 1


def test_exported_model_has_an_output_for_each_part_and_metadata(tmp_path):
    run = toys.train(tmp_path, "ppo", Strict)
    session, agent = onnxruntime.InferenceSession(noisyrl.export(run, values=True)), noisyrl.load(run)
    names = [output.name for output in session.get_outputs()]
    assert names == ["action.amount", "action.route.0", "action.route.1", "values"]
    observation, mask = np.float32([0.3, -0.2]), np.bool_([0, 1, 0, 1, 0, 0, 0, 1, 1])
    amount, first, second, _ = session.run(None, {"observation": observation[None], "action_mask": mask[None]})
    action = agent.act(observation, mask)
    np.testing.assert_allclose(
        [*amount[0], *first, *second[0]], np.hstack([action["amount"], *action["route"]]), rtol=1e-5
    )
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["noisyrl.algorithm"], metadata["noisyrl.step"]) == ("ppo", str(run.summary["best_step"]))
    assert json.loads(metadata["noisyrl.spaces"])["action"]["paths"] == [["amount"], ["route", 0], ["route", 1]]


def test_probabilities_of_a_q_agent_are_rejected(tmp_path):
    with pytest.raises(UsageError, match="probabilities: dqn has no distribution"):
        noisyrl.export(toys.train(tmp_path, "dqn", toys.Sampled), probabilities=True)
