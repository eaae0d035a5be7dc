"""The base class of the trainer's event listeners."""

from pathlib import Path
from typing import Any, ClassVar

from noisyrl.framework.config.schema import Config
from noisyrl.framework.training.events import Event


class Recorder:
    is_required: ClassVar[bool] = False  # if true, an exception aborts the run; otherwise it detaches the recorder

    def __init__(self, config: Config, folder: Path, state: Any = None) -> None:
        """`state` is what `state_dict` returned, if the run is being resumed."""

    def record(self, event: Event) -> None:
        raise NotImplementedError

    def state_dict(self) -> Any:
        return None

    def close(self) -> None:
        pass
