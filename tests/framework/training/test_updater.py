import pytest
import toys

from noisyrl.framework.launch.assembly import build_trainer


@pytest.mark.parametrize(("updates_per_step", "expected_count"), [(0.1, 16), (1 / 3, 53), (1, 160)])
@pytest.mark.parametrize(("num_envs", "rollout_steps"), [(1, 1), (1, 5), (16, 1), (16, 5)])
def test_updates_per_step_do_not_depend_on_how_steps_are_collected(
    num_envs, rollout_steps, updates_per_step, expected_count
):
    overrides = {"learning_starts": 80, "updates_per_step": updates_per_step, "train__engine": "eager"}
    run = toys.build_components(env__num_envs=num_envs, **overrides)
    fragment, updater = run.collector.collect(rollout_steps, 0, 0), build_trainer(run.blueprint, None).updater
    for _ in range(240 // fragment.step_count):
        updater.add_fragment(fragment)
    assert updater.learner.update_count == updater.schedule.update_count == expected_count
