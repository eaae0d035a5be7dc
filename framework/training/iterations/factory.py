"""Selects the iteration strategy."""

from noisyrl.envs.instances import EnvFactory
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.runtimes.messages import CollectorInitialState
from noisyrl.framework.training.fused_updater import FusedUpdater
from noisyrl.framework.training.iterations.fused import FusedIteration
from noisyrl.framework.training.iterations.host import HostIteration
from noisyrl.framework.training.iterations.iteration import Iteration
from noisyrl.framework.training.timing import Statistics
from noisyrl.framework.training.updater import Updater


def open_iteration(
    blueprint: Blueprint,
    factory: EnvFactory,
    updater: Updater,
    statistics: Statistics,
    initial_states: list[CollectorInitialState],
) -> Iteration:
    if isinstance(updater, FusedUpdater):
        return FusedIteration(blueprint, factory, updater, statistics, initial_states)
    arguments = blueprint, factory, updater, statistics, initial_states
    if not blueprint.config.runtime.workers:
        return HostIteration(*arguments)
    from noisyrl.framework.training.iterations.distributed import DistributedIteration  # imports Ray

    return DistributedIteration(*arguments)
