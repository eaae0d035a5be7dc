"""Counts the updates that are due."""

from noisyrl.framework.config.algo import AlgoSettings


class UpdateSchedule:
    """`step_count` covers the steps added to the replay, so it restarts at 0 if a run resumes without its replay."""

    def __init__(self, settings: AlgoSettings, env_count: int) -> None:
        self._settings, self._env_count = settings, env_count
        self.step_count = self.update_count = 0

    def count_due_updates(self, added_step_count: int = 0) -> int:
        """Returns the updates that are due after a further `added_step_count` steps."""
        planned_count = self._settings.count_planned_updates(self.step_count + added_step_count, self._env_count)
        return max(0, planned_count - self.update_count)

    def state_dict(self) -> dict[str, int]:
        return {"step_count": self.step_count, "update_count": self.update_count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step_count, self.update_count = state["step_count"], state["update_count"]
