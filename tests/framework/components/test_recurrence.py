from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
import toys
from task_toys import Recall, Strict
from vector_toys import Clocks

import noisyrl
from noisyrl.algos.dqn import QNetwork
from noisyrl.errors import UsageError
from noisyrl.framework.components.unrolling import unroll_batch
from noisyrl.framework.networks.recurrent import STATE

pytestmark = pytest.mark.usefixtures("no_curves")

SMALL = {"recurrent_size": 3, "sequence_steps": 4, "train__engine": "eager"}


@noisyrl.register("network", "q_without_memory")
class MemorylessQNetwork(QNetwork):
    def forward(self, observation):
        return torch.zeros(*observation["part0"].shape[:-1], 2) * self.head.bias


@pytest.mark.parametrize(
    ("kind", "cell_class", "order"), [("gru", torch.nn.GRUCell, [1, 0, 2]), ("lstm", torch.nn.LSTMCell, [1, 0, 3, 2])]
)
def test_step_equals_torchs_cell(kind, cell_class, order):
    encoder, cell = toys.build_components("dqn", recurrent=kind, **SMALL).network.encoder, cell_class(2, 3)
    tensors = encoder.input_gates.weight, encoder.state_gates.weight, encoder.input_gates.bias
    reordered = [tensor.unflatten(0, (-1, 3))[order].flatten(0, 1) for tensor in tensors]
    cell.load_state_dict(dict(zip(cell.state_dict(), [*reordered, torch.zeros_like(cell.bias_hh)], strict=True)))
    observation, state = {"part0": torch.randn(5, 2)}, torch.randn(5, encoder.state_size)
    expected = cell(observation["part0"], state if kind == "gru" else state.chunk(2, -1))
    torch.testing.assert_close(
        encoder.step(observation, state)[1], torch.hstack([expected] if kind == "gru" else expected)
    )


@pytest.mark.parametrize(
    ("algorithm", "env", "overrides"),
    [
        ("a2c", toys.Counter, {"rollout_steps": 12}),
        ("a2c", Clocks, {"rollout_steps": 12}),
        ("dqn", toys.Counter, {"burn_in_steps": 0}),
        ("dqn", toys.Counter, {"burn_in_steps": 5, "n_step": 3, "env__frame_stack": 2}),
        ("per_dqn", Clocks, {"burn_in_steps": 2, "n_step": 2}),
    ],
)
def test_unrolled_states_are_those_that_acted(algorithm, env, overrides):
    """The weights do not change, so each row's features must follow from its own stored state."""
    replay = {"buffer_size": 40, "batch_size": 256} if "dqn" in algorithm else {}
    run = toys.build_components(algorithm, env, recurrent="lstm", **SMALL, **replay, **overrides)
    encoder = run.network.encoder
    assert run.blueprint.spaces.has_reset_steps == (env is Clocks)
    for _ in range(12):
        batch = noisyrl.Batch.from_tensors(toys.to_tensors(toys.collect_batch(run)), torch.ones(()), torch.ones(()))
        unrolled = unroll_batch(encoder, batch, 4)
        features, states = encoder.step(batch.obs, batch.extras[STATE])
        torch.testing.assert_close(encoder(unrolled.obs), features)
        if "n_step" not in overrides:
            torch.testing.assert_close(encoder(unrolled.next_obs), encoder.step(batch.next_obs, states)[0])
    assert 0 < (batch.extras[STATE] == 0).all(-1).float().mean() < 0.7


def test_n_step_target_has_the_state_before_its_own_next_observation():
    """With one cue, the state and the observation are functions of the time, which the discount reveals."""
    env = partial(toys.Constant, 6, False, truncates=True, rewards=[1, 2, 4, 8, 16, 32])
    run = toys.build_components("dqn", env, recurrent="gru", n_step=3, gamma=0.5, batch_size=256, **SMALL)
    for _ in range(6):
        arrays = toys.collect_batch(run)
    batch = noisyrl.Batch.from_tensors(toys.to_tensors(arrays), torch.ones(()), torch.ones(()))
    encoder, step_counts = run.network.encoder, (-batch.discount.log2()).round().long()
    history = [torch.zeros(1, 3)]
    for _ in range(6):
        history.append(encoder.step({"part0": batch.obs["part0"][:1]}, history[-1])[1])
    times = (batch.reward / step_counts).log2().round().long()  # each discounted reward equals the first
    assert set(step_counts.tolist()) == {1, 2, 3}
    torch.testing.assert_close(unroll_batch(encoder, batch, 4).next_obs[STATE], torch.cat(history)[times + step_counts])


@pytest.mark.parametrize(
    ("algorithm", "env", "overrides"),
    [
        ("ppo", Strict, {"noise": "factorised", "recurrent": "lstm"}),
        ("pqn", "noisyrl/CartPole-v1", {"recurrent": "gru"}),
        ("rainbow", Recall, {"recurrent": "gru", "burn_in_steps": 2}),
    ],
)
def test_recurrent_run_resumes_exactly(tmp_path, algorithm, env, overrides):
    toys.assert_resumes_exactly(tmp_path, algorithm, env, sequence_steps=4, **overrides)


def test_agent_recalls_a_cue_through_each_interface(tmp_path):
    settings = {"algo.recurrent": "gru", "algo.rollout_steps": 8, "algo.lr": 0.01, "algo.hidden": [16]}
    settings |= {"algo.recurrent_size": 8, "eval.every_steps": 2048, "train.stop_at_return": 1.0}
    run = noisyrl.train("a2c", settings | {"train.total_steps": 40_000}, tmp_path / "run", env=Recall, progress=False)
    agent, session = noisyrl.load(run), onnxruntime.InferenceSession(noisyrl.export(run, probabilities=True))
    for cue in 0, 1, 0:
        agent.reset()
        state, exported_state = None, np.zeros((1, 8), np.float32)
        for observation in np.float32([[2 * cue - 1, 0], [0, 0], [0, 0], [0, 1]]):
            action, (predicted, state) = agent.act(observation), agent.predict(observation, state, deterministic=True)
            inputs = {"observation": observation[None], "state": exported_state}
            exported, probabilities, exported_state = session.run(None, inputs)
        assert (action, predicted, exported.item(), probabilities.argmax()) == (cue,) * 4
        np.testing.assert_allclose(exported_state, state[0], atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "overrides", "message"),
    [
        ("sac", {}, "Unknown key 'algo.recurrent' for sac"),
        ("ppo", {"rollout_steps": 10, "minibatches": 4}, "must be a multiple"),
        ("dqn", {"components__network": "q_without_memory"}, "does not call the `encoder`"),
    ],
)
def test_unsupported_combination_is_rejected(tmp_path, algorithm, overrides, message):
    with pytest.raises(UsageError, match=message):
        toys.train(tmp_path, algorithm, Recall, recurrent="gru", **overrides)
