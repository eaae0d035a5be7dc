"""Opens and saves collectors, in the driver or in a worker."""

import logging
from typing import Any

from noisyrl.envs.instances import EnvFactory
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.exploration import BonusCollector, Exploration
from noisyrl.framework.components.learner import Learner
from noisyrl.framework.runtimes.messages import CollectorInitialState, State
from noisyrl.framework.seeding import SeedName, get_global_rng_state, seed_global_rngs, set_global_rng_state

log = logging.getLogger(__name__)


def open_collector(
    blueprint: Blueprint,
    factory: EnvFactory,
    learner: Learner,
    initial_state: CollectorInitialState,
    exploration: Exploration | None,
) -> Any:
    """A collector owns its process's global generators, because its environments may use them."""
    index, state = initial_state
    seed_global_rngs(blueprint.seed(SeedName.GLOBALS, index))
    factory = factory.offset_indices(blueprint.worker_index * blueprint.config.env.num_envs)
    collector = blueprint.build("collector", factory, learner.network, index)
    try:
        if exploration is not None:
            collector = BonusCollector(blueprint, collector, exploration.explorer, index)
        if state is not None:
            collector.load_state_dict(state["collector"])
            set_global_rng_state(state["globals"])
        else:
            for call in blueprint.env_calls:
                collector.call_envs(call)
    except BaseException:
        collector.close()
        raise
    return collector


def get_collector_state(collector: Any) -> State | None:
    state = collector.state_dict()
    return state and {"collector": state, "globals": get_global_rng_state()}


def plan_initial_states(worker_count: int, saved: list[CollectorInitialState]) -> list[CollectorInitialState]:
    """Saved collectors continue. Any other gets an unused index, so that no seed or stream id is used twice."""
    count = max(1, worker_count)
    is_same_count = len(saved) == count
    if is_same_count and all(entry.state for entry in saved):
        return saved
    if saved:
        cause = "an error or async mode left them unsaved" if is_same_count else "the number of workers has changed"
        log.warning("The episodes that were in progress restart, because %s.", cause)
    first_index = max((entry.collector_index + 1 for entry in saved), default=0)
    return [CollectorInitialState(first_index + offset) for offset in range(count)]
