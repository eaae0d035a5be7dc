"""Runs a job with Stable-Baselines3 or with SBX, which has the same interface."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from jobs import JitClock, Job, LapTimer, SolveTimer, receive_job, serve_actions
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack
from workloads import EVAL_EPISODES, MINATAR, PONG, Workload


def make_envs(work: Workload) -> VecEnv:
    if work.env == PONG:
        wrapper = {"terminal_on_life_loss": False}
        frames = make_atari_env("ale_py:" + PONG, work.envs, env_kwargs={"frameskip": 1}, wrapper_kwargs=wrapper)
        return VecFrameStack(frames, 4)
    if work.env.startswith("costly_envs:"):
        import costly_envs

        return SubprocVecEnv([getattr(costly_envs, work.env.partition(":")[2])] * work.envs, start_method="fork")
    if work.env == MINATAR:
        import minatar.gym

        minatar.gym.register_envs()
    return DummyVecEnv([partial(gym.make, work.env, disable_env_checker=True)] * work.envs)


def build_kwargs(work: Workload) -> dict[str, Any]:
    kwargs = {"policy": "CnnPolicy" if work.env == PONG else "MlpPolicy", "learning_rate": work.lr, "gamma": work.gamma}
    kwargs |= {"policy_kwargs": {"net_arch": list(work.hidden)}, "batch_size": work.batch, "device": "cpu"}
    if work.is_on_policy:
        kwargs |= {"n_steps": work.rollout, "n_epochs": work.epochs, "gae_lambda": work.gae_lambda}
        return kwargs | {"ent_coef": work.entropy, "normalize_advantage": work.algorithm == "ppo"}
    kwargs |= {"buffer_size": work.buffer, "learning_starts": work.starts}
    kwargs |= {"train_freq": work.rollout, "gradient_steps": work.updates}
    if work.algorithm == "dqn":
        names = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")
        return kwargs | dict(zip(names, work.epsilon, strict=True)) | {"target_update_interval": work.target_steps}
    if work.algorithm == "td3":
        kwargs["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    return kwargs | {"tau": work.tau}


class GridFeatures(BaseFeaturesExtractor):
    def __init__(self, space: gym.spaces.Box) -> None:
        height, width, channels = space.shape
        super().__init__(space, 16 * (height - 2) * (width - 2))
        self.convolution = torch.nn.Conv2d(channels, 16, 3)

    def forward(self, grids: torch.Tensor) -> torch.Tensor:
        return self.convolution(grids.movedim(-1, 1)).relu().flatten(1)


def build_sb3(job: Job) -> tuple[Any, int, Callable[[], int]]:
    """Return the model, its parameter count, and a function that reads the optimiser's update count."""
    work, kwargs = job.work, build_kwargs(job.work)
    torch.set_num_threads(job.threads)
    if work.algorithm == "a2c":
        del kwargs["batch_size"], kwargs["n_epochs"]
        kwargs["use_rms_prop"] = False
    if work.env == MINATAR:
        kwargs["policy_kwargs"]["features_extractor_class"] = GridFeatures
    if work.env == PONG:  # its extractor includes the hidden layer
        kwargs["policy_kwargs"] = {"net_arch": [], "features_extractor_kwargs": {"features_dim": work.hidden[0]}}
    model = getattr(sb3, work.algorithm.upper())(env=make_envs(work), seed=job.seed, **kwargs)
    trainable = [tensor for name, tensor in model.policy.named_parameters() if "target" not in name]
    trainable += [model.log_ent_coef] if work.algorithm == "sac" else []
    states = getattr(model, "critic", model.policy).optimizer.state
    return model, sum(map(torch.numel, trainable)), lambda: int(next(iter(states.values()), {"step": 0})["step"])


def build_sbx(job: Job, jit: JitClock) -> tuple[Any, int, Callable[[], int]]:
    """SBX has no A2C. Its PPO with one epoch over one batch has the same gradient."""
    import jax_common  # not at the top, where JAX would count towards Stable-Baselines3's memory and start-up
    import sbx

    work = job.work
    torch.set_num_threads(1)  # SBX uses torch only to hold batches
    jax_common.record_compile_times(jit)
    if work.env == MINATAR:
        sbx.dqn.policies.QNetwork = jax_common.GridQNetwork  # the policy has no option for it
    algorithm = sbx.PPO if work.is_on_policy else getattr(sbx, work.algorithm.upper())
    model = algorithm(env=make_envs(work), seed=job.seed, **build_kwargs(work))
    states = [value for name, value in (vars(model.policy) | vars(model)).items() if name.endswith("_state")]
    critic = "vf_state" if work.is_on_policy else "qf_state"
    return model, jax_common.count_parameters(states), lambda: int(getattr(model.policy, critic).step)


def evaluate_greedy(model: Any, envs: list[gym.Env], seeds: np.random.Generator) -> float:
    """Return the mean return of one greedy episode per environment, with batched actions."""
    observations, total = {env: env.reset(seed=int(seeds.integers(2**31)))[0] for env in envs}, 0.0
    while observations:
        # Always a full batch, since each new size would be compiled.
        batch = np.resize(list(observations.values()), (len(envs), *envs[0].observation_space.shape))
        for env, action in zip(list(observations), model.predict(batch, deterministic=True)[0], strict=False):
            observations[env], reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            if terminated or truncated:
                del observations[env]
    return total / len(envs)


class RoundCallback(BaseCallback):
    def __init__(self, timer: LapTimer | SolveTimer) -> None:
        super().__init__()
        self._timer = timer

    def _on_rollout_start(self) -> None:
        self._timer.on_round_end(self.model.num_timesteps)

    _on_training_end = _on_rollout_start

    def _on_step(self) -> bool:
        return True


def main(job: Job) -> None:
    jit = JitClock()
    model, parameter_count, count_updates = build_sbx(job, jit) if job.library == "sbx" else build_sb3(job)
    if job.kind == "act":
        serve_actions(partial(model.predict, model.env.reset()[0], deterministic=True), parameter_count)
    if job.kind == "solve":
        envs = [gym.make(job.work.env, disable_env_checker=True) for _ in range(EVAL_EPISODES)]
        timer = SolveTimer(job, partial(evaluate_greedy, model, envs, np.random.default_rng(job.seed)), jit)
    else:
        timer = LapTimer(count_updates, lambda: {"parameters": parameter_count})
    model.learn(job.work.total_steps, RoundCallback(timer), log_interval=None)


if __name__ == "__main__":
    main(receive_job())
