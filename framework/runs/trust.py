"""Decides whether the code that a run's config names may be imported, and its references resolved.

Training records, per user and outside the run, a hash of the code that its config names. A run that names the same
code needs no `--trust`, even after it has been moved.
"""

import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from noisyrl.errors import UsageError
from noisyrl.framework.config.keys import WRAPPER_KEYS, is_under
from noisyrl.framework.config.layers import Layer
from noisyrl.framework.config.references import REFERENCE
from noisyrl.framework.runs.run import Run, is_run_config

log = logging.getLogger(__name__)


def record_trust(layer: Layer) -> None:
    if sensitive := _select_sensitive_settings(layer.values):
        try:
            _get_record_path(sensitive).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _get_record_path(sensitive).touch()
        except OSError as error:
            log.warning("Cannot record that this run is yours (%s), so opening it will need --trust.", error)


def require_trust(layer: Layer) -> None:
    # A literal secret reads no local state, unlike the reference that replaces it.
    sensitive = _select_sensitive_settings(layer.unsealed_values or layer.values)
    if sensitive and not _get_record_path(sensitive).exists():
        listing = "; ".join(f"{key}: {value}" for key, value in layer.values.items() if _is_sensitive(key, value))
        raise UsageError(
            f"{layer.origin} was not written by a run of yours, and names code to import, a host to contact or a "
            f"variable to read ({listing}). "
            "If you trust it, add --trust, or trust=True in Python."
        )


def require_trusted_sources(layers: Iterable[Layer]) -> None:
    """Calls `require_trust` for each layer that comes from a run's config.yaml."""
    for file in (Path(layer.origin) for layer in layers):
        if is_run_config(file):
            require_trust(Run(file.parent).stored_config())


def _select_sensitive_settings(values: dict[str, Any]) -> dict[str, Any]:
    """With a reference, all of `env` is included: another kwarg, such as a host, determines where the value goes."""
    has_reference = REFERENCE.search(str(values)) is not None
    return {
        key: value
        for key, value in values.items()
        if _is_sensitive(key, value) or (has_reference and is_under(key, "env", "eval.env"))
    }


def _is_sensitive(key: str, value: Any) -> bool:
    """An interpolation could hide a name, and some environments import a `module:name` given as an argument."""
    return (
        (bool(value) and is_under(key, "plugins", *WRAPPER_KEYS, "extends", "runtime.address", "recorder_kwargs"))
        or "${" in str(value)
        or (is_under(key, "env", "eval.env", "algo.function") and _has_colon(value))
    )


def _has_colon(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_colon, value.values() if isinstance(value, dict) else value))
    return ":" in str(value)


def _get_record_path(sensitive: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(sorted(sensitive.items()), default=str).encode()).hexdigest()
    return user_state_path("noisyrl") / "trusted" / digest
