import pytest

from noisyrl import UsageError
from noisyrl.framework.config.resolve import load_config, to_yaml, warn_of_quoted_values

ALGORITHMS = ["dqn", "noisy_dqn", "dueling_dqn", "noisy_dueling_dqn", "a3c", "noisy_a3c"]


def write_config(tmp_path, config):
    file = tmp_path / "written.yaml"
    file.write_text(to_yaml(config), encoding="utf-8")
    return file


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algo.lrr=0.1", "Unknown key 'algo.lrr' for dqn. Did you mean 'algo.lr'?"),
        ("env.size=10", "env.kwargs.size"),
        ("seed=1", "Did you mean 'train.seed'?"),
        ("trian.seed=1", "Did you mean 'train.seed'?"),
        ("algo.gae_lambda=1", "Unknown key 'algo.gae_lambda' for dqn"),
        ("extends=a3c", "only in a YAML file"),
        ("env=Acrobot-v1", "env is a section"),
        ("eval=null", "eval is a section. Set its keys, as in eval.episodes=0"),
        ("algo.gamma=1.5", "algo.gamma must be at least 0 and at most 1, not 1.5"),
        ("algo.lr=0", "algo.lr must be above 0"),
        ("algo.lr=.nan", "algo.lr must be a finite number"),
        ("train.stop_at_return=-.inf", "train.stop_at_return must be a finite number"),
        ("train.seed=1e30", "train.seed must be smaller"),
        ("train.seed=1.5", "train.seed cannot be 1.5: it must be an integer"),
        ("train.seed=true", "it must be an integer"),
        ("algo.lr=0,1", "algo.lr cannot be '0,1': it must be a number"),
        ("algo.lr=???", "algo.lr has no value"),
        ("algo.dueling=2", "true or false"),
        ("algo.hidden=64", "it must be a list"),
        ("algo.convolutions=[16,3,1]", "each item must be a list"),
        ("algo.hidden=[8,0]", "algo.hidden must be at least 1"),
        ("algo.batch_size=1e11", "algo.batch_size must be at least 1 and at most"),
        ("train.engine=fast", "train.engine must be one of auto, eager, traced, compiled"),
        ("algo.sigma0=0.1", "algo.sigma0 would be ignored"),
        ("train.init_replay=true", "train.init_replay would be ignored"),
        ("env.wrappers={name: a:B}", "env.wrappers cannot be"),
        ("env.wrappers=[{nam: a:B}]", "'nam'"),
        ("env.wrappers=[{kwargs: {}}]", "env.wrappers[0].name has no value"),
        ("algo.lr=${algo.nothing}", "algo.lr: Interpolation key"),
    ],
)
def test_error_names_the_key_and_the_cause(override, message):
    with pytest.raises(UsageError) as error:
        load_config("dqn", [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algo.epsilon_end=0.1"], "algo.epsilon_end would be ignored"),
        (["algo.hidden=[8]", "algo.plain_layers=2"], "no noisy layer"),
        (["train.stop_at_return=1", "eval.episodes=0"], "requires evaluation"),
    ],
)
def test_conflicting_settings_are_rejected(overrides, message):
    with pytest.raises(UsageError, match=message):
        load_config("noisy_dqn", overrides)


def test_changing_algo_name_disables_earlier_exploration_settings():
    assert load_config("atari/dqn", ["algo.name=noisy_dqn"]).algo.is_noisy
    with pytest.raises(UsageError, match="epsilon_end would be ignored"):
        load_config("atari/dqn", ["algo.name=noisy_dqn", "algo.epsilon_end=0.2"])


def test_numeric_and_null_literals_are_coerced():
    config = load_config("dqn", ["train.total_steps=1e6", "algo.buffer_size=50_000", "algo.max_grad_norm=None"])
    assert (config.train.total_steps, config.algo.buffer_size, config.algo.max_grad_norm) == (10**6, 50_000, None)
    assert isinstance(config.train.total_steps, int)


def test_interpolation_uses_overridden_values():
    config = load_config("dqn", ["algo.buffer_size=${train.total_steps}", "train.total_steps=77"])
    assert config.algo.buffer_size == 77


@pytest.mark.parametrize(
    "value",
    ["${oc.env:HOME,a}", r"\\${oc.decode:1}", ["x", {"y": "${oc.select:a}"}], "${${oc.env:HOME}}", "${ oc.env:HOME}"],
)
def test_resolvers_are_rejected(value):
    with pytest.raises(UsageError, match="only plain"):
        load_config("dqn", {"env.kwargs.secret": value})


def test_environment_variables_are_not_expanded(tmp_path):
    with pytest.raises(UsageError, match="only plain"):
        load_config("dqn", {"train.init_from": "${oc.env:HOME}"})
    config = load_config("dqn", {"env.kwargs": {"a": r"\\${oc.env:HOME}", "b": "${env.kwargs.a}/b"}})
    assert config.env.kwargs == {"a": r"\${oc.env:HOME}", "b": r"\${oc.env:HOME}/b"}
    assert load_config(write_config(tmp_path, config)) == config


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_config_round_trips_through_yaml(tmp_path, algorithm):
    config = load_config(algorithm, ["algo.lr=1e-5"])
    assert load_config(write_config(tmp_path, config)) == config


def test_ambiguous_strings_round_trip_through_yaml(tmp_path):
    texts = ["1e3", "no", "010", "1:30", "null", "é\N{NO-BREAK SPACE}ü", "```", r"C:\new", r"\${a:b}", r"\\\${a}"]
    config = load_config("dqn", {"env.kwargs": {"texts": texts, "by_number": {1: 2}}})
    assert config.env.kwargs["texts"][-2:] == ["${a:b}", r"\${a}"]
    assert load_config(write_config(tmp_path, config)) == config


def test_override_can_disable_a_setting_from_a_file(tmp_path):
    file = write_config(tmp_path, load_config("noisy_dqn", ["algo.sigma0=0.2"]))
    assert "sigma0" in file.read_text()
    assert "sigma0" not in to_yaml(load_config(file, ["algo.noise=none"]))


def test_quoted_scalar_in_kwargs_logs_a_warning(caplog):
    kwargs = {"slippery": "false", "rate": "0.5", "mode": "None", "map": "4x4", "size": 3}
    warn_of_quoted_values(load_config("dqn", {"env.kwargs": kwargs}))
    assert [message.split()[0] for message in caplog.messages] == [f"env.kwargs.{name}" for name in list(kwargs)[:3]]
