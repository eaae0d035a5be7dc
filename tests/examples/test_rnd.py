from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from tiny_runs import load_checkpoint_part

import noisyrl
from noisyrl.framework import registry
from noisyrl.framework.components.exploration import Exploration
from noisyrl.framework.config.resolve import load_config

pytestmark = pytest.mark.usefixtures("no_curves")

EXAMPLES = Path(__file__).parents[2] / "examples"
RND = {"plugins": [str(EXAMPLES / "rnd.py")], "explorer__name": "rnd", "explorer__width": 8, "train__engine": "eager"}


def make_batch(*next_states):
    zeros = torch.zeros(len(next_states))
    return noisyrl.Batch({}, zeros, zeros, zeros, {"part0": torch.tensor(next_states)}, {}, torch.zeros(()))


def make_explorer(**overrides):
    return Exploration(toys.build_blueprint("dqn", toys.DiscreteBandit, **RND | overrides)[0]).explorer


def test_the_bonus_is_the_error_over_its_running_mean():
    rnd, step = make_explorer(explorer__width=2, explorer__scale_rate=0.5), make_batch(0)
    toys.set_output(rnd.target[-1], [1.0, 1.0])
    toys.set_output(rnd.predictor[-1], [2.0, 4.0])
    assert (rnd.bonus(step, {}).item(), rnd.loss(step).item(), rnd.bonus(step, {}).item()) == (0, 5, 1)
    toys.set_output(rnd.predictor[-1], [1.0, 3.0])
    assert (rnd.bonus(step, {}).item(), rnd.loss(step).item()) == pytest.approx((2 / 5, 2))
    assert rnd.bonus(step, {}).item() == pytest.approx(
        2 / 3
    )  # the later error has twice the weight: (5 + 2 * 2) / 3 = 3


def test_training_freezes_the_target_and_keeps_the_bonus_high_for_unseen_states():
    class NeverTwo(toys.DiscreteBandit):
        def get_observation(self):
            return self.time % 2

    rnd = toys.run_trainer(
        "q_learning", NeverTwo, **RND, explorer__lr=0.02, explorer__update_steps=1
    ).updater.exploration.explorer
    *seen, unseen = rnd.bonus(make_batch(0, 1, 2), {}).tolist()
    assert unseen > 10 * max(seen)
    assert torch.equal(toys.flatten_parameters(rnd.target), toys.flatten_parameters(make_explorer().target))


def test_rnd_traces_with_stacked_frames_and_continuous_actions(tmp_path):
    overrides = {
        "env__frame_stack": 2,
        "train__engine": "traced",
        "train__log_every_steps": 16,
        "learning_starts": 1000,
    }
    run = toys.train(tmp_path, "td3", "Pendulum-v1", eval__episodes=0, **RND | overrides)
    assert (run.metrics["explorer/bonus"][1:] > 0.1).all()


@pytest.mark.parametrize("file", ["rnd_dqn.yaml", "rnd_ppo.yaml"])
def test_yaml_enables_rnd_and_null_disables_it(file):
    enabled, disabled = (
        load_config(EXAMPLES / file, overrides) for overrides in (["explorer.width=5"], ["explorer.name=null"])
    )
    assert (enabled.explorer.name, enabled.explorer.width, disabled.explorer) == ("rnd", 5, noisyrl.ExplorerSettings())
    assert enabled.algo == disabled.algo


@pytest.mark.slow
def test_ppo_solves_deepsea_only_with_rnd(tmp_path):
    enabled, disabled = (
        noisyrl.train(EXAMPLES / "rnd_ppo.yaml", {"explorer.name": name}, tmp_path / str(name), progress=False)
        for name in ("rnd", None)
    )
    assert enabled.summary["best_return"] > 0.9 > disabled.summary["best_return"]


def test_agent_loads_after_the_explorer_file_is_deleted(tmp_path, unload_modules):
    file = tmp_path / "temporary_rnd.py"
    file.write_text((EXAMPLES / "rnd.py").read_text().replace('"explorer", "rnd"', '"explorer", "temporary_rnd"'))
    run = toys.train(
        tmp_path, "dqn", "CartPole-v1", **RND | {"plugins": [str(file)], "explorer__name": "temporary_rnd"}
    )
    expected = noisyrl.load(run.path).q_values([0, 0, 0, 0])
    file.unlink()
    unload_modules()
    del registry._registered["explorer"]["temporary_rnd"]
    assert np.array_equal(noisyrl.load(run.path).q_values([0, 0, 0, 0]), expected)


@pytest.mark.slow
def test_worker_bonuses_equal_local_bonuses_across_resume(tmp_path, ray):
    """The explorer's weights must be broadcast from the start, before the agent's weights change."""
    overrides = RND | {"normalise_observations": False, "train__log_every_steps": 16, "train__schedule_steps": 192}
    local = toys.train(tmp_path / "local", "dqn", "CartPole-v1", **overrides)
    partial_run = toys.train(
        tmp_path / "remote", "dqn", "CartPole-v1", runtime__workers=1, train__total_steps=80, **overrides
    )
    remote = noisyrl.resume(partial_run, {"train.total_steps": 192}, progress=False)
    assert remote.metrics["explorer/bonus"].tolist() == local.metrics["explorer/bonus"].tolist()


def test_a3c_worker_gradients_include_the_bonus(tmp_path, ray):
    """CartPole's reward is 1 per step, so no return of a rollout is near 100 without the bonus."""
    overrides = RND | {"explorer__weight": 100, "runtime__workers": 1, "eval__episodes": 0}
    run = toys.train(tmp_path, "a3c", "CartPole-v1", **overrides)
    assert run.metrics["value_loss"].item() > 100**2
    assert run.episodes["return"].tolist() == run.episodes["length"].tolist() != []
    assert load_checkpoint_part(run.path, part="training")["trainer"]["exploration"]["learner"]["updates"] == 12
