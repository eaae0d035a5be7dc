"""Matches dotted config keys by whole path segments."""

KWARGS_KEYS = ("env.kwargs", "eval.env.kwargs", "recorder_kwargs")
MAPPING_KEYS = (*KWARGS_KEYS, "schedules")  # the user chooses the keys under these
WRAPPER_KEYS = ("env.wrappers", "eval.env.wrappers")


def is_under(key: str, *paths: str) -> bool:
    """Whether `key` equals one of `paths` or is nested in one. `algo.lr_warmup` is not under `algo.lr`."""
    return any(key == path or key.startswith(f"{path}.") for path in paths)


def find_mapping_key(key: str) -> str | None:
    """Returns the one of `MAPPING_KEYS` that `key` is an entry of."""
    return next((path for path in MAPPING_KEYS if key.startswith(f"{path}.")), None)
