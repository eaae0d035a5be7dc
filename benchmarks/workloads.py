"""Library-independent workloads. ours.py and each *_peer.py translate them."""

from dataclasses import dataclass, replace

FIRST_SEED = 100  # tuning uses only lower seeds
EVAL_EVERY_STEPS, EVAL_EPISODES = 2500, 20
CARTPOLE, ACROBOT, MOUNTAINCAR = "CartPole-v1", "Acrobot-v1", "MountainCar-v0"
LUNARLANDER, PENDULUM, MINATAR, PONG = "LunarLander-v3", "Pendulum-v1", "MinAtar/Breakout-v1", "ALE/Pong-v5"


@dataclass(frozen=True)
class Workload:
    """In each round, `envs` environments take `rollout` steps each, followed by `updates` updates.

    The optimiser is Adam. PPO and A2C have a separate actor and critic. Before `hidden`, MinAtar has one convolution of
    16 3x3 filters, and Pong has the three of the Nature DQN.
    """

    algorithm: str
    env: str
    hidden: tuple[int, ...]
    batch: int
    envs: int = 1
    rollout: int = 1
    updates: int = 1
    lr: float = 1e-3
    gamma: float = 0.99
    total_steps: int = 10**9
    is_tensor: bool = False  # noisyrl runs its tensor version of `env`, in the fused iteration
    # With a replay
    buffer: int = 100_000
    starts: int = 1000
    tau: float = 0.005  # SAC and TD3
    target_steps: int = 1280  # between DQN's target syncs
    epsilon: tuple[float, float, float] = (0.05, 0.05, 0.1)  # start, end, and the fraction of the run for the decay
    # On-policy
    gae_lambda: float = 1.0
    entropy: float = 0.0
    has_tanh: bool = True

    @property
    def is_on_policy(self) -> bool:
        return self.algorithm in ("ppo", "a2c")

    @property
    def activation(self) -> str:
        return "tanh" if self.is_on_policy and self.has_tanh else "relu"

    @property
    def env_kind(self) -> str:
        return "tensor" if self.is_tensor else "Gymnasium"

    @property
    def round_steps(self) -> int:
        return self.envs * self.rollout

    @property
    def updates_per_step(self) -> float:
        return self.updates / self.round_steps

    @property
    def minibatches(self) -> int:
        return self.round_steps // self.batch

    @property
    def epochs(self) -> int:
        return self.updates // self.minibatches


# The on-policy shapes follow RL Baselines3 Zoo.
_LANDER_PPO = Workload(
    "ppo", LUNARLANDER, (64, 64), 64, 16, 1024, 4 * 256, lr=3e-4, gamma=0.999, gae_lambda=0.98, entropy=0.01
)
EQUAL_WORK = {
    "per-step": Workload("dqn", CARTPOLE, (128, 128), 64),
    "sparse": Workload("dqn", CARTPOLE, (120, 120), 128, rollout=10),
    "vector": Workload("dqn", CARTPOLE, (64, 64), 128, envs=16),
    "wide": Workload("dqn", CARTPOLE, (256, 256), 64, rollout=256, updates=128),
    "minatar": Workload("dqn", MINATAR, (128,), 32, lr=2.5e-4, target_steps=1000),
    # The replay is full before the first lap, so that memory does not depend on the number of steps taken.
    "pong": Workload("dqn", PONG, (512,), 32, rollout=4, lr=1e-4, buffer=2000, starts=2000, target_steps=1000),
    "ppo-cartpole": Workload("ppo", CARTPOLE, (64, 64), 256, 8, 32, 20, gamma=0.98, gae_lambda=0.8),
    "ppo-lunarlander": _LANDER_PPO,
    "a2c-cartpole": Workload("a2c", CARTPOLE, (64, 64), 40, 8, 5, lr=7e-4),
    "a2c-lunarlander": Workload("a2c", LUNARLANDER, (64, 64), 40, 8, 5, lr=8.3e-4, gamma=0.995, entropy=1e-5),
    "sac-pendulum": Workload("sac", PENDULUM, (256, 256), 256, lr=3e-4),
    "td3-pendulum": Workload("td3", PENDULUM, (256, 256), 256),
}
# The shapes of RLtools' published Pendulum times, which are for 300,000 steps of PPO and 10,000 of SAC.
_RLTOOLS_WORK = {
    "ppo-rltools": Workload(
        "ppo", PENDULUM, (64, 64), 256, 4, 1024, 2 * 16, gamma=0.9, gae_lambda=0.95, has_tanh=False, is_tensor=True
    ),
    "sac-rltools": Workload("sac", PENDULUM, (64, 64), 100, buffer=10_000, starts=100, is_tensor=True),
}
TENSOR_WORK = {
    name: replace(work, is_tensor=True)
    for name, work in {
        "per-step-tensor": EQUAL_WORK["per-step"],
        "sparse-tensor": EQUAL_WORK["sparse"],
        "vector-tensor": EQUAL_WORK["vector"],
        "ppo-tensor-8": EQUAL_WORK["ppo-cartpole"],
        "ppo-tensor-256": replace(EQUAL_WORK["ppo-cartpole"], envs=256, batch=2048, updates=4 * 4),
        "a2c-tensor-8": EQUAL_WORK["a2c-cartpole"],
        "a2c-tensor-256": replace(EQUAL_WORK["a2c-cartpole"], envs=256, batch=256 * 5),
        "sac-tensor": EQUAL_WORK["sac-pendulum"],
        "td3-tensor": EQUAL_WORK["td3-pendulum"],
    }.items()
} | _RLTOOLS_WORK
ALL_WORK = EQUAL_WORK | TENSOR_WORK


def _build_tuned_dqn(env: str, batch: int, rollout: int, updates: int, **settings: object) -> Workload:
    return Workload("dqn", env, (256, 256), batch, 1, rollout, updates, **settings)


# By preset directory: the goal score, and the peers' settings from RL Baselines3 Zoo.
SOLVE = {
    "cartpole": (
        475,
        _build_tuned_dqn(
            CARTPOLE, 64, 256, 128, lr=2.3e-3, target_steps=10, epsilon=(1, 0.04, 0.16), total_steps=50_000
        ),
    ),
    "acrobot": (
        -100,
        _build_tuned_dqn(
            *(ACROBOT, 128, 4, 4),
            **{"lr": 6.3e-4, "buffer": 50_000, "starts": 0, "target_steps": 250},
            **{"epsilon": (1, 0.1, 0.12), "total_steps": 100_000},
        ),
    ),
    "mountaincar": (
        -110,
        _build_tuned_dqn(
            *(MOUNTAINCAR, 128, 16, 8),
            **{"lr": 4e-3, "buffer": 10_000, "gamma": 0.98, "target_steps": 600},
            **{"epsilon": (1, 0.07, 0.2), "total_steps": 120_000},
        ),
    ),
    "lunarlander": (200, replace(_LANDER_PPO, total_steps=1_000_000)),
}


def can_run(library: str, work: Workload) -> bool:
    """Whether the peer `library` runs `work`. Only a peer with a compiled environment runs the tensor rows."""
    if library == "rejax":
        return work.env not in (LUNARLANDER, PONG)  # gymnax has neither
    if library == "rltools":
        return work in _RLTOOLS_WORK.values()
    return not work.is_tensor


def get_tensor_id(env: str) -> str:
    return f"noisyrl/{env}"
