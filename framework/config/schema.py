"""The sections of a config, other than `algo`."""

from dataclasses import dataclass, field, replace
from typing import Any

from noisyrl.framework.config.algo import AlgoSettings
from noisyrl.framework.config.fields import Condition, setting

HAS_INIT_FROM = Condition("train.init_from", "set", lambda run: run is not None)
HAS_WORKERS = Condition("runtime.workers", "above 0", lambda workers: workers > 0)
EVALUATING = Condition("eval.episodes", "above 0", lambda episodes: episodes > 0)
EXPLORING = Condition("explorer.name", "set", lambda name: name is not None)


@dataclass
class ExplorerSettings:
    name: str | None = setting(
        None, "A registered explorer, whose bonus is added to the rewards that are learned from."
    )
    weight: float = setting(1.0, "Multiplies the bonus, into the units of the rewards.", at_least=0, only_if=EXPLORING)
    lr: float = setting(1e-3, "Adam's learning rate for the explorer's own loss.", above=0, only_if=EXPLORING)
    update_steps: int = setting(4, "The maximum steps per environment in an update.", at_least=1, only_if=EXPLORING)


@dataclass
class WrapperSettings:
    name: str = "???"
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class EnvSettings:
    id: str = setting("", "A Gymnasium id, `module:Class` or `file.py:Class`.")
    kwargs: dict[str, Any] = setting({}, "As for `gymnasium.make`.")
    wrappers: list[WrapperSettings] = setting([], "`{name: module:Class, kwargs: ...}` items, innermost first.")
    info_keys: list[Any] = setting(
        [], "Keys of `info` to record for each episode: names, or `{key: K, reduce: sum, default: 0}` items."
    )
    backend: str = setting(
        "auto", "What steps a batch of environments.", choices=("auto", "serial", "native", "envpool")
    )
    num_envs: int = setting(16, "Environments per collector.", at_least=1, at_most=65_536)
    frame_stack: int | None = setting(
        None, "How many of the latest observations the agent sees. null is 4 for Atari, else 1.", at_least=1, at_most=64
    )
    action_layout: str = setting(
        "auto",
        "Whether each combination of a MultiDiscrete or MultiBinary action is one action, or each entry a branch.",
        choices=("auto", "joint", "factorised"),
    )
    index_kwarg: str | None = setting(None, "A keyword argument that tells each instance its unique index, from 0.")
    max_instances: int | None = setting(
        None, "The maximum number of open environments, evaluation included.", at_least=1
    )


@dataclass
class TrainSettings:
    total_steps: int = setting(100_000, "Transitions, summed over environments and workers.", at_least=1)
    schedule_steps: int | None = setting(
        None, "Steps over which epsilon and the learning rate decay. null is `total_steps`.", at_least=1
    )
    seed: int = setting(0, "Seeds every random number generator.", at_least=0)
    device: str = setting("cpu", "`cpu`, `cuda` or `cuda:N`. Workers always use the CPU.")
    engine: str = setting("auto", "How updates run.", choices=("auto", "eager", "traced", "compiled"))
    iteration: str = setting(
        "auto",
        "`fused` keeps a tensor environment's data in graphs. `auto` does if it can.",
        choices=("auto", "host", "fused"),
    )
    threads: int = setting(1, "Torch's threads in the driver. More help only large networks.", at_least=1, at_most=1024)
    precision: str = setting("float32", "The dtype of convolutions in an update.", choices=("float32", "bfloat16"))
    stop_at_return: float | None = setting(None, "Stop once an evaluation's mean reaches this. null never does.")
    log_every_steps: int = setting(1000, "Steps between rows of `metrics.csv`.", at_least=1)
    init_from: str | None = setting(None, "A run directory whose weights this run starts from.")
    init_checkpoint: str = setting("best", "Which of its checkpoints.", choices=("best", "last"), only_if=HAS_INIT_FROM)
    init_replay: bool = setting(False, "Start from its replay too.", only_if=HAS_INIT_FROM)

    def is_finished(self, step: int, last_mean_return: float | None) -> bool:
        threshold = self.stop_at_return
        return step >= self.total_steps or (
            threshold is not None and last_mean_return is not None and last_mean_return >= threshold
        )

    def progress(self, step: int) -> float:
        return min(1.0, step / (self.schedule_steps or self.total_steps))


@dataclass
class CheckpointSettings:
    every_seconds: float = setting(60.0, "Time between checkpoints. Slow saves are spaced further apart.", at_least=0)
    every_steps: int | None = setting(None, "Also keep the weights at each multiple of this step.", at_least=1)
    keep_replay: bool | None = setting(
        None, "Keep a replay of over 100 MB when the run has finished. null keeps it if the disk has space."
    )


@dataclass
class EvalEnvSettings:
    kwargs: dict[str, Any] = setting({}, "Merged over `env.kwargs`, for evaluation only.")
    wrappers: list[WrapperSettings] | None = setting(None, "In place of `env.wrappers`. null keeps those.")


@dataclass
class EvalSettings:
    every_steps: int | None = setting(5000, "Steps between evaluations. 0 or null: only at the end.", at_least=0)
    episodes: int = setting(20, "Episodes per evaluation. 0 turns evaluation off.", at_least=0, at_most=1_000_000)
    metric: str = setting(
        "mean_return",
        "The column of `evals.csv` or `metrics.csv` that chooses the best checkpoint.",
        only_if=EVALUATING,
    )
    goal: str = setting(
        "max", "Whether to maximise or minimise `eval.metric`.", choices=("max", "min"), only_if=EVALUATING
    )
    noise: bool = setting(False, "Act under sampled noise, instead of with the mean weights.")
    max_episode_steps: int | None = setting(
        None,
        "Replaces the time limit in evaluation. null is the environment's own limit, or 10,000 if it has none.",
        at_least=1,
    )
    env: EvalEnvSettings = field(default_factory=EvalEnvSettings)


@dataclass
class RuntimeSettings:
    workers: int = setting(
        0, "Ray actors that collect. 0 collects in this process. `auto` uses the free cores.", at_least=0
    )
    mode: str = setting(
        "sync", "`sync` is reproducible. `async` uses results as they arrive.", choices=("sync", "async")
    )
    address: str | None = setting(
        None, "The host:port of an existing Ray cluster. null starts a private local one.", only_if=HAS_WORKERS
    )
    max_lag: int = setting(
        1000,
        "In `async` mode, the maximum updates between collecting a step and learning from it.",
        at_least=0,
        only_if=HAS_WORKERS,
    )
    hang_seconds: float = setting(
        600.0,
        "A worker is replaced when one call of an environment takes longer than this.",
        at_least=1,
        only_if=HAS_WORKERS,
    )
    max_restarts: int = setting(
        3, "The maximum consecutive restarts of a failed worker.", at_least=0, only_if=HAS_WORKERS
    )


@dataclass
class ComponentSettings:
    network: str = setting("", "The registered network.")
    policy: str = setting("greedy", "Chooses actions.")
    collector: str = setting("batched", "Steps environments with the policy.")
    replay: str = setting("uniform", "Turns fragments into batches.")
    learner: str = setting("gradient", "Turns batches into new weights.")
    tester: str = setting("episodic", "Scores the policy.")


@dataclass
class Config:
    plugins: list[str] = setting([], "Modules or `.py` files to import, in the driver and in every worker.")
    env: EnvSettings = field(default_factory=EnvSettings)
    algo: AlgoSettings = field(default_factory=AlgoSettings)
    explorer: ExplorerSettings = field(default_factory=ExplorerSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    runtime: RuntimeSettings = field(default_factory=RuntimeSettings)
    components: ComponentSettings = field(default_factory=ComponentSettings)
    recorders: list[str] = setting([], "Registered listeners to the trainer's events, besides the CSV files.")
    recorder_kwargs: dict[str, Any] = setting({}, "The keyword arguments of each recorder, by its name.")
    callbacks: list[str] = setting([], "Registered callbacks, which can act on the run.")
    schedules: dict[str, Any] = setting({}, "The schedule of each setting that changes during the run, by its name.")

    def list_wrappers(self) -> list[WrapperSettings]:
        return [*self.env.wrappers, *(self.eval.env.wrappers or ())]

    def make_evaluation_config(self) -> "Config":
        """Returns a config whose environment is the one for evaluation."""
        changes = self.eval.env
        wrappers = self.env.wrappers if changes.wrappers is None else changes.wrappers
        env = replace(self.env, kwargs=self.env.kwargs | changes.kwargs, wrappers=wrappers)
        return replace(self, env=env, eval=replace(self.eval, env=EvalEnvSettings()))

    @property
    def training_env_count(self) -> int:
        return self.env.num_envs * max(1, self.runtime.workers)

    @property
    def round_steps(self) -> int:
        """The transitions that one collector takes per rollout."""
        return self.algo.rollout_steps * self.env.num_envs
