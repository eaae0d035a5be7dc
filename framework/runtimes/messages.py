"""The messages between an iteration and its collectors."""

from typing import Any, NamedTuple

from noisyrl.framework.data import Fragment, Gradients

State = dict[str, Any]


class CollectionRequest(NamedTuple):
    length: int  # steps per environment
    step: int
    version: int


class CollectionResult(NamedTuple):
    fragment: Fragment
    seconds: float  # spent in the worker
    gradients: Gradients | None = None
    engine_name: str | None = None  # of the engine that computed the gradients


class CollectorInitialState(NamedTuple):
    """A collector starts with the seeds of its index, and from a saved state if there is one."""

    collector_index: int
    state: State | None = None
