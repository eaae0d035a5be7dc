"""All that is needed to build any component of a run, in the driver or in a worker."""

from dataclasses import dataclass, field
from typing import Any

import torch

from noisyrl.envs.calls import EnvCall
from noisyrl.envs.factory import Creator, make_factory
from noisyrl.envs.instances import EnvFactory
from noisyrl.envs.lookup import is_pool_id
from noisyrl.envs.spaces import Spaces, get_interface_version
from noisyrl.errors import UsageError
from noisyrl.framework import registry
from noisyrl.framework.action_layout import choose_action_codec
from noisyrl.framework.algorithm import Algorithm
from noisyrl.framework.config.kwargs import decode_kwargs
from noisyrl.framework.config.schema import Config
from noisyrl.framework.engine.routine import Engine
from noisyrl.framework.explorer import Explorer
from noisyrl.framework.machine import count_run_cores
from noisyrl.framework.networks.network import Model
from noisyrl.framework.runs.reopen import describe_space_difference
from noisyrl.framework.scheduler import Scheduler
from noisyrl.framework.seeding import Seed, SeedName, derive_seed, fork_global_rngs
from noisyrl.framework.tensor_envs.factory import make_tensor_factory
from noisyrl.framework.tensor_envs.lookup import find_tensor_spec
from noisyrl.framework.user_code.hooks import reject_renamed_hooks

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Blueprint:
    """Holds classes rather than names, so that it reaches a worker even when they are defined in a user's script."""

    config: Config
    algorithm: Algorithm
    components: dict[str, Any]
    spaces: Spaces
    engine: Engine
    device: torch.device
    scheduler: Scheduler
    env_calls: list[EnvCall] = field(default_factory=list)  # by callbacks so far; a new collector repeats them
    worker_index: int = 0
    is_fused: bool = False  # whether the collector and the replay are those of the fused iteration
    validates_info_keys: bool = False  # whether a key that the first episodes never report is an error

    @classmethod
    def from_config(cls, config: Config, spaces: Spaces, engine: Engine, device: torch.device = CPU) -> "Blueprint":
        scheduler = Scheduler(config)
        algorithm = registry.find_component("algorithm", config.algo.name)(scheduler.settings)
        if not config.components.network:
            raise UsageError(f"components.network is missing. Set it in the defaults of {config.algo.name}, as in 'q'.")
        components = {kind: registry.find_component(kind, name) for kind, name in vars(config.components).items()}
        if config.explorer.name is not None:
            components["explorer"] = registry.find_component("explorer", config.explorer.name)
            if not issubclass(components["explorer"], Explorer):
                raise UsageError(f"explorer.name={config.explorer.name} must be a subclass of noisyrl.Explorer.")
        reject_renamed_hooks(type(algorithm), type(config.algo), *components.values())
        return cls(config, algorithm, components, spaces, engine, device, scheduler)

    @property
    def batch_env_count(self) -> int:
        """The number of environments in an on-policy batch."""
        return self.config.env.num_envs if self.algorithm.gradients_in_workers else self.config.training_env_count

    def seed(self, *path: str | int) -> Seed:
        return derive_seed(self.config.train.seed, *path)

    def build(self, kind: str, *arguments: Any, **options: Any) -> Any:
        return self.components[kind](self, *arguments, **options)

    def build_network(self) -> Model:
        with fork_global_rngs(self.seed(SeedName.NETWORK)):
            return self.components["network"](self.config.algo, self.spaces).to(self.device)


def make_env_factory(
    config: Config, creator: Creator | None = None, weights: dict[str, Any] | None = None
) -> EnvFactory:
    """`creator`, a function from the user's program, replaces `env.id`. `weights` are a stored agent's."""
    if not (creator is None or callable(creator) or isinstance(creator, EnvFactory)):
        actual = f"an instance of {type(creator).__name__}"
        raise UsageError(f"env must be a function or class that makes the environment, not {actual}.")
    if creator is None and config.env.id.startswith("<"):
        raise UsageError(
            f"The environment {config.env.id} was passed from Python. "
            "Pass it again from there, as env= of noisyrl.resume or noisyrl.evaluate."
        )
    env, wrappers = config.env, [vars(wrapper) for wrapper in config.env.wrappers]
    version = get_interface_version(weights and weights["spaces"])
    kwargs, decoded_wrappers = decode_kwargs(env.kwargs, wrappers)
    source = creator or env.id
    if not is_pool_id(source, env.backend) and (spec := find_tensor_spec(source, kwargs, env.index_kwarg)):
        factory = make_tensor_factory(spec, kwargs, decoded_wrappers, env.index_kwarg, version, env.backend)
    else:
        factory = make_factory(source, kwargs, decoded_wrappers, env.index_kwarg, version, env.backend)
    if factory.uses_threads and config.runtime.address is None:  # a worker on a cluster reserves one core
        factory.thread_count = max(1, count_run_cores() // max(1, config.runtime.workers))
    factory.indices = factory.indices[: env.max_instances]
    return factory


def inspect_env(config: Config, factory: EnvFactory, weights: dict[str, Any] | None = None) -> Spaces:
    """Creates one environment to read its spaces, and rejects one that the algorithm cannot act in."""
    with fork_global_rngs(derive_seed(config.train.seed, SeedName.INSPECTION)):
        sample = factory.sample()
    actions = choose_action_codec(config, sample, weights and weights["spaces"])
    if sample.requires_normalisation and not getattr(config.algo, "normalise_observations", False):
        raise UsageError(
            "The environment has a NormalizeObservation wrapper, whose work the agent does, so that its statistics are "
            "saved. Set algo.normalise_observations=true, or remove the wrapper."
        )
    return Spaces.from_sample(sample, config.env.frame_stack or factory.frame_stack, actions)


def attach_evaluation_env(
    config: Config, creator: Creator | None, factory: EnvFactory, spaces: Spaces, weights: dict[str, Any] | None = None
) -> None:
    """Makes `factory.for_evaluation()` follow `eval.env`. `spaces` are those of `factory`."""
    if (evaluation_config := config.make_evaluation_config()).env == config.env:
        return
    try:
        evaluation_factory = make_env_factory(evaluation_config, creator, weights)
        evaluation_spaces = inspect_env(evaluation_config, evaluation_factory, {"spaces": spaces.to_json()})
    except UsageError as error:
        raise UsageError(f"eval.env: {error}") from None
    if difference := describe_space_difference(evaluation_spaces, spaces.to_json()):
        raise UsageError(f"eval.env must keep the spaces of the training environment, but {difference}.")
    factory.evaluation_env = evaluation_factory, evaluation_spaces
