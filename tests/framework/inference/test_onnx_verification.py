"""A model that differs from its agent is rejected, except for ties. Models are built directly, for speed."""

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from onnx import TensorProto, helper, numpy_helper

from noisyrl import RunError
from noisyrl.framework.inference.onnx_module import PolicyModule
from noisyrl.framework.inference.onnx_verification import sample_observations, verify_model


def create_policy(algorithm, action_space, env=None):
    blueprint, _ = toys.build_blueprint(
        algorithm, env or (lambda: toys.Sampled(action_space=action_space)), hidden=[16]
    )
    return blueprint.build("policy", blueprint.build_network(), 1, blueprint.seed("test"), exploring=False)


def compute_actions(policy):
    with torch.no_grad():
        actions, _ = policy.choose(toys.to_tensors(sample_observations(policy, 256)))
    return np.array([policy.blueprint.spaces.actions.decode(action) for action in actions.numpy()])


def verify_actions(actions, policy):
    """Verifies a model that returns `actions` for the sampled observations."""
    node = helper.make_node("Constant", [], ["action"], value=numpy_helper.from_array(actions))
    observation = helper.make_tensor_value_info("observation", TensorProto.FLOAT, [None, 2])
    action = helper.make_tensor_value_info("action", helper.np_dtype_to_tensor_dtype(actions.dtype), actions.shape)
    graph = helper.make_graph([node], "policy", [observation], [action])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    verify_model(model, policy, PolicyModule(policy, ()))


@pytest.mark.parametrize(
    ("algorithm", "action_space", "error"),
    [
        ("dqn", spaces.Discrete(3), 1),
        ("dqn", spaces.Discrete(3, start=5000), 1),
        ("ppo", spaces.MultiDiscrete([2] * 6), 1),
        ("sac", spaces.Box(-1, 1, (12,)), 1e-3),
        ("sac", spaces.Box(1000, 1001, (1,)), 1e-2),
        ("ppo", spaces.Box(-1e-5, 1e-5, (1,)), 1e-7),
        ("ppo", spaces.Box(-np.inf, np.inf, (1,)), np.nan),
    ],
)
def test_one_wrong_action_component_is_rejected(algorithm, action_space, error):
    policy = create_policy(algorithm, action_space)
    actions = compute_actions(policy)
    verify_actions(actions, policy)
    actions.reshape(256, -1)[200, 0] += error
    with pytest.raises(RunError, match=r"where the agent chooses .* observation 201 of 256"):
        verify_actions(actions, policy)


@pytest.mark.parametrize(("gap", "action", "is_tie"), [(1e-7, 0, True), (1e-7, 2, False), (1e-3, 0, False)])
def test_only_a_tied_action_may_replace_the_best(gap, action, is_tie):
    policy = create_policy("dqn", spaces.Discrete(3))
    toys.set_output(policy.network.head, [0.7, 0.7 + gap, 0.2])
    weights = toys.flatten_parameters(policy.network)
    assert set(compute_actions(policy)) == {1}
    if is_tie:
        verify_actions(np.full(256, action), policy)
    else:
        with pytest.raises(RunError, match=f"chooses {action} where the agent chooses 1"):
            verify_actions(np.full(256, action), policy)
    assert torch.equal(toys.flatten_parameters(policy.network), weights)


def test_observations_are_sampled_near_the_training_data_and_with_masks():
    policy = create_policy("dqn", None, toys.Masked)
    policy.network.encoder.parts["part0"].standardise.mean.fill_(1000)
    observations = sample_observations(policy, 256)
    assert len(policy.network.encoder(toys.to_tensors(observations)).unique(dim=0)) == 256
    assert len(np.unique(observations["action_mask"], axis=0)) == 7  # all but the empty one
