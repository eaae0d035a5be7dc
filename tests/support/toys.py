"""Toy environments, and builders for the components of a run that need no run directory."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tiny_runs import assert_same_run
from torch import nn

import noisyrl
from noisyrl.algos.dqn import QNetwork
from noisyrl.framework.blueprint import Blueprint, inspect_env, make_env_factory
from noisyrl.framework.config.resolve import load_config
from noisyrl.framework.engine.choice import choose_device, choose_engine, configure_torch
from noisyrl.framework.launch.assembly import build_trainer
from noisyrl.framework.runtimes.messages import CollectorInitialState
from noisyrl.framework.seeding import fork_global_rngs
from noisyrl.framework.training.iterations.factory import open_iteration

ALGORITHMS = ["dqn", "noisy_dqn", "dueling_dqn", "noisy_dueling_dqn", "a3c", "noisy_a3c"]
ALGORITHMS += ["double_dqn", "per_dqn", "c51", "qr_dqn", "rainbow", "soft_q", "bootstrapped_dqn", "a2c", "ppo", "pqn"]
ALGORITHMS += ["hyper_dqn", "iqn", "btr"]
CONTINUOUS = ["ddpg", "td3", "sac", "crossq"]  # continuous actions only
TABULAR = ["q_learning", "sarsa"]
ON_POLICY = ("a3c", "noisy_a3c", "a2c", "ppo", "pqn")
DISTRIBUTIONAL = ("c51", "qr_dqn", "rainbow", "iqn", "btr")
NOISY = ("noisy_dqn", "noisy_dueling_dqn", "noisy_a3c", "rainbow", "btr")

# Pinned, so that retuning an algorithm's defaults changes no test.
_PINNED = {
    "env.num_envs": 4,
    "algo.gamma": 0.9,
    "algo.final_lr_factor": 1.0,
    "algo.rollout_steps": 4,
    "train.total_steps": 192,
    "train.engine": "traced",
    "train.stop_at_return": None,
    "eval.every_steps": 0,
    "eval.episodes": 2,
}
_PINNED_FOR_NETWORKS = {
    "algo.hidden": [16],
    "algo.activation": "relu",
    "algo.layer_norm": True,
    "algo.normalise_observations": True,
    "algo.reward_scale": 1.0,
    "algo.lr": 1e-3,
    "algo.max_grad_norm": 10.0,
}
_PINNED_FOR_EPOCHS = {"algo.epochs": 2, "algo.minibatches": 2}
_PINNED_FOR_REPLAY = {
    "algo.batch_size": 8,
    "algo.buffer_size": 1000,
    "algo.learning_starts": 32,
    "algo.updates_per_step": 0.125,
    "algo.n_step": 1,
}
_PINNED_FOR_TARGET = {"algo.target_sync_updates": 1, "algo.target_tau": 0.1}


class Counter(gym.Env):
    """Observations are (random episode id, step index). Rewards are 1, 2, 3, ... unless `rewards` is given."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, length=5, terminates=True, truncates=False, rewards=None):
        self.length, self.terminates, self.truncates, self.rewards = length, terminates, truncates, rewards

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = int(self.np_random.integers(2**20)), 0
        return self.get_observation(), self.get_info()

    def step(self, action):
        self.time += 1
        reward = self.rewards[self.time - 1] if self.rewards else self.time
        is_last = self.time == self.length
        return self.get_observation(), reward, is_last and self.terminates, is_last and self.truncates, self.get_info()

    def get_observation(self):
        return np.array([self.episode, self.time], np.float64)

    def get_info(self):
        return {}


class Constant(Counter):
    """Returns the same observation at every step."""

    def get_observation(self):
        return np.array([1.0, -1.0])


class Sampled(Counter):
    """Samples observations from `observation_space`, and asserts that each action is in `action_space`."""

    def __init__(self, observation_space=Counter.observation_space, action_space=Counter.action_space, length=5):
        super().__init__(length)
        self.observation_space, self.action_space = observation_space, action_space

    def step(self, action):
        assert self.action_space.contains(action), action
        return super().step(action)

    def get_observation(self):
        self.observation_space.seed(self.episode + self.time)
        return self.observation_space.sample()


class Masked(Counter):
    """Masks action `time % 3`, and asserts that it is not taken."""

    def step(self, action):
        assert action != self.time % 3, "a masked action was taken"
        return super().step(action)

    def get_info(self):
        return {"action_mask": (np.arange(3) != self.time % 3).astype(np.int8)}


class DiscreteBandit(Counter):
    """The reward is 1 if the action equals the observation, and 0 otherwise."""

    observation_space = spaces.Discrete(3)

    def step(self, action):
        reward = float(action == self.get_observation())
        observation, _, *rest = super().step(action)
        return observation, reward, *rest

    def get_observation(self):
        return (self.episode + self.time) % 3


class ContinuousBandit(DiscreteBandit):
    """The reward is the negative mean absolute difference between the action and the observation (0, 1 or 2)."""

    action_space = spaces.Box(-1, 3, (2,))

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = -float(np.abs(action - self.get_observation()).mean())
        observation, _, *rest = Counter.step(self, action)
        return observation, reward, *rest


class EpisodicLife(gym.Wrapper):
    """Terminates every second step, like a lost Atari life, but resets `env` only when its own episode has ended."""

    is_game_over = True

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.is_game_over, self.last_result = terminated or truncated, (observation, info)
        return observation, reward, terminated or self.unwrapped.time % 2 == 0, truncated, info

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options=options) if self.is_game_over else self.last_result


@noisyrl.register("network", "toy_batch_norm")
class BatchNormQNetwork(QNetwork):
    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.body.append(nn.BatchNorm1d(settings.hidden[-1]))


def build_overrides(algorithm, **overrides):
    """Returns the overrides of a short run. `lr` stands for `algo.lr`, and `env__num_envs` for `env.num_envs`."""
    keys = {name.replace("__", ".") if "__" in name else f"algo.{name}": value for name, value in overrides.items()}
    if "plugins" in overrides:
        keys["plugins"] = keys.pop("algo.plugins")
    if algorithm in TABULAR:
        return _PINNED | {"algo.lr": 0.5} | keys
    if algorithm in ON_POLICY or "a3c" in algorithm:
        return _PINNED | _PINNED_FOR_NETWORKS | (_PINNED_FOR_EPOCHS if algorithm in ("ppo", "pqn") else {}) | keys
    has_td_loss = algorithm not in (*DISTRIBUTIONAL, *CONTINUOUS) and "distribution" not in overrides
    td_loss = {"algo.td_loss": "huber"} if has_td_loss else {}
    target = {} if algorithm == "crossq" else _PINNED_FOR_TARGET
    return _PINNED | _PINNED_FOR_NETWORKS | _PINNED_FOR_REPLAY | target | td_loss | keys


def build_blueprint(algorithm="dqn", env=Counter, **overrides):
    """Returns (blueprint, environment factory). `env` is an id, or a callable that creates one environment."""
    env_creator = None if isinstance(env, str) else env
    config = load_config(algorithm, build_overrides(algorithm, env__id="Toy" if env_creator else env, **overrides))
    device = choose_device(config.train.device)
    update_count = config.algo.count_planned_updates(config.train.total_steps, config.env.num_envs)
    factory = make_env_factory(config, env_creator)
    engine = choose_engine(config.train.engine, update_count, device)
    return Blueprint.from_config(config, inspect_env(config, factory), engine, device), factory


def build_components(algorithm="dqn", env=Counter, **overrides):
    """Returns the components of a run, so that a test can call them directly."""
    blueprint, factory = build_blueprint(algorithm, env, **overrides)
    network = blueprint.build_network()
    return SimpleNamespace(
        blueprint=blueprint,
        factory=factory,
        network=network,
        learner=blueprint.build("learner", network),
        collector=blueprint.build("collector", factory, network, 0),
        replay=blueprint.build("replay"),
    )


def build_with_q_outputs(algorithm, online, target, **overrides):
    """Returns the components of a Q agent whose heads output the constants `online` and `target`."""
    run = build_components(algorithm, **overrides)
    set_output(run.network.head, online)
    set_output(run.learner.target.head, target)
    return run


def compute_loss(run, batch):
    """Returns the algorithm's `loss` on `batch`, after calling its `prepare`."""
    algorithm = run.blueprint.algorithm
    with torch.no_grad():
        extras = algorithm.prepare(run.network, batch) | batch.extras
    return algorithm.loss(run.network, run.learner.target, replace(batch, extras=extras))


def collect_batch(run):
    """Collects rollouts until an update would be due, and returns its batch."""
    config = run.blueprint.config
    while True:
        run.replay.add(run.collector.collect(config.algo.rollout_steps, 0, 0))
        if run.replay.is_on_policy or config.algo.count_planned_updates(run.replay.storage.step_count):
            for batch in run.replay.sample_batches(1, 0):
                return batch


def sample_actions(run, exploring=True, step=10**6, mask=None):
    """Returns the policy's actions for 4,000 all-zero observations."""
    policy = run.blueprint.build("policy", run.network, 4000, run.blueprint.seed("test"), exploring=exploring)
    observations = run.blueprint.spaces.observations.allocate(4000)
    if mask is not None:
        observations["action_mask"][:] = mask
    policy.begin_rollout(step, 0)
    return policy.act(observations, np.ones(4000, bool))[0]


def run_trainer(algorithm="dqn", env=Counter, **overrides):
    """Trains without evaluation, and returns the trainer."""
    blueprint, factory = build_blueprint(algorithm, env, **overrides)
    trainer = build_trainer(blueprint, None)
    with (
        configure_torch(1),
        fork_global_rngs(blueprint.seed("driver")),
        closing(
            open_iteration(blueprint, factory, trainer.updater, trainer.statistics, [CollectorInitialState(0)])
        ) as iteration,
    ):
        for _ in trainer.run(iteration, None):
            pass
    return trainer


def train(directory, algorithm="noisy_dqn", env=Counter, **overrides):
    """Trains through the public API."""
    if isinstance(env, str):
        overrides["env__id"], env = env, None
    return noisyrl.train(algorithm, build_overrides(algorithm, **overrides), directory / "run", env=env, progress=False)


def assert_resumes_exactly(directory, algorithm, env, **overrides):
    """Compares a run of 192 steps with one that stops mid-episode at step 80 and is resumed."""
    overrides |= {"train__schedule_steps": 192, "train__log_every_steps": 16}
    uninterrupted = train(directory / "uninterrupted", algorithm, env, **overrides)
    resumed = train(directory / "resumed", algorithm, env, train__total_steps=80, **overrides)
    noisyrl.resume(resumed.path, {"train.total_steps": 192}, env=None if isinstance(env, str) else env, progress=False)
    assert_same_run(uninterrupted, resumed, checkpoints=["last"], tables=["episodes", "metrics"])
    return uninterrupted


def get_log_messages(caplog):
    """Returns the messages of noisyrl's loggers only, because torch logs many records during compilation."""
    return [record.getMessage() for record in caplog.records if record.name.startswith("noisyrl")]


def to_tensors(arrays):
    return {name: torch.tensor(array) for name, array in arrays.items()}


def create_batch(action, reward, discount, next_mask=None, **extras):
    """Returns transitions between all-zero `Counter` observations. The lists have shape [batch] or [time, env]."""
    observation = {"part0": torch.zeros(*np.shape(reward), 2)}
    next_observation = observation | (
        {} if next_mask is None else {"action_mask": torch.tensor([next_mask], dtype=bool)}
    )
    step = map(torch.tensor, (action, reward, discount))
    return noisyrl.Batch(observation, *step, next_observation, to_tensors(extras), torch.zeros(()))


def flatten_parameters(network):
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


def set_output(layer, values):
    """Makes an `nn.Linear` output `values` for every input."""
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(values))
