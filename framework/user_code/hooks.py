"""Rejects a plugin that overrides a method under its name in version 0.1.0, since nothing would call it."""

from noisyrl.errors import UsageError

_NEW_NAMES = {
    "begin_episodes": "reset_memory",
    "due_batches": "sample_batches",
    "take_feedback": "update_priorities",
    "draw_rows": "sampler_class",
    "take_metrics": "pop_metrics",
    "lay_out": "flatten_weights",
    "gradients": "compute_gradients",
    "apply": "apply_gradients",
    "learn": "learn_step",
    "correct": "apply_td_update",
    "row": "compute_row_index",
    "planned_updates": "count_planned_updates",
    "temperature_at": "compute_temperature",
    "next_step": "select_next_action",
    **{name: f"compute_{name}" for name in ("next_value", "actor_loss", "distribution_loss", "policy_terms")},
}


def reject_renamed_hooks(*classes: type) -> None:
    for plugin in classes:
        for old_name, new_name in _NEW_NAMES.items():
            if hasattr(plugin, old_name) and hasattr(plugin, new_name):
                raise UsageError(
                    f"{plugin.__name__} defines {old_name}(), which noisyrl no longer calls. "
                    f"Define {new_name} instead, as the changelog describes."
                )
