"""Placeholders for values that a run must not store: `${oc.env:NAME}` and `${secret:ID}`.

The first is an environment variable. The second replaces a literal secret stored in the user's state directory.
"""

import hmac
import json
import logging
import os
import re
import secrets
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from noisyrl.errors import RunError, UsageError
from noisyrl.secret_names import is_secret_key

log = logging.getLogger(__name__)

REFERENCE = re.compile(r"\$\{(?:oc\.env:(?P<variable>[A-Za-z_]\w*)|secret:(?P<id>[0-9a-f]{12}))\}", re.ASCII)

_URL_PASSWORD = re.compile(
    r"://[^/@:\s]*:[^/@\s]+@|://\S*[?&][\w-]*(token|key|secret|password|signature|sig)=[^&\s]", re.I
)
_MIN_REDACTED_LENGTH = 4  # a shorter value also occurs in unrelated words, so it is redacted only between quotes
_PROCESS_HMAC_KEY = secrets.token_bytes(32)

_values_by_reference: dict[str, Any] = {}  # stored by this process, or received from the driver
_references_by_text: dict[str, str] = {}  # what `redact_text` replaces


def is_secret(key: str, value: Any) -> bool:
    """A short integer under a secret's key is an index or a count, and a boolean is never a secret."""
    if isinstance(value, str):
        return bool(value) and (is_secret_key(key) or bool(_URL_PASSWORD.search(value)))
    return type(value) is int and len(str(value)) >= _MIN_REDACTED_LENGTH and is_secret_key(key)


def store_secret(value: str | int) -> str:
    """Returns the reference. Equal values get the same reference, so that runs with equal settings are pooled."""
    directory, content, hmac_key = _get_secret_directory(), json.dumps(value).encode(), _PROCESS_HMAC_KEY
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write_once(directory / "key", hmac_key)
        hmac_key = (directory / "key").read_bytes()
        _write_once(directory / _compute_secret_id(hmac_key, content), content)
    except OSError as error:
        log.warning("Cannot write %s (%s), so later commands need the secret again.", directory, error.strerror)
    reference = f"${{secret:{_compute_secret_id(hmac_key, content)}}}"
    import_references({reference: value})
    return reference


def resolve_references(key: str, text: str) -> Any:
    """`key` names the setting in an error message."""
    if match := REFERENCE.fullmatch(text):
        return _read_reference(key, match)
    return REFERENCE.sub(lambda match: str(_read_reference(key, match)), text)


def export_references(text: str) -> dict[str, Any]:
    """Returns the values of the references in `text`, for a process on another machine."""
    return {match[0]: _read_reference("env", match) for match in REFERENCE.finditer(text)}


def import_references(values: Mapping[str, Any]) -> None:
    _values_by_reference.update(values)
    for reference, value in values.items():
        _register_redaction(reference, value)


def redact_text(text: str) -> str:
    """Replaces each value that this process has stored or resolved with its reference."""
    if not _references_by_text:
        return text
    values = "|".join(map(re.escape, sorted(_references_by_text, key=len, reverse=True)))
    return re.sub(f"{REFERENCE.pattern}|{values}", lambda match: _references_by_text.get(match[0], match[0]), text)


@contextmanager
def redact_errors() -> Iterator[None]:
    """An environment's exception may quote its kwargs. Any other exception passes through unchanged."""
    try:
        yield
    except Exception as error:
        messages = "".join(traceback.format_exception(error, limit=0))  # of its causes too
        if redact_text(messages) == messages:
            raise
        message = str(error) if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: {error}"
        error_class = UsageError if isinstance(error, UsageError) else RunError
        raise error_class(redact_text(message)).with_traceback(error.__traceback__) from None


def _read_reference(key: str, match: re.Match[str]) -> Any:
    value = _values_by_reference.get(match[0])
    if value is None and match["variable"]:
        if (value := os.environ.get(match["variable"])) is None:
            raise UsageError(f"{key} reads the environment variable {match['variable']}, which is not set.")
    elif value is None:
        with suppress(OSError, ValueError):
            value = json.loads((_get_secret_directory() / match["id"]).read_bytes())
        if value is None:
            raise UsageError(
                f"{key} is a secret, which runs do not store, and {_get_secret_directory()} does not contain it. "
                "Pass it again as an override, as a value or as '${oc.env:NAME}'."
            )
    _register_redaction(match[0], value)
    return value


def _register_redaction(reference: str, value: Any) -> None:
    text = str(value)
    for form in (text, repr(text)[1:-1]) if len(text) >= _MIN_REDACTED_LENGTH else (repr(text),) * bool(text):
        _references_by_text[form] = reference


def _compute_secret_id(hmac_key: bytes, content: bytes) -> str:
    """Uses an HMAC, because a plain hash in a shared run would allow offline guessing of a weak password."""
    return hmac.digest(hmac_key, content, "sha256").hex()[:12]


def _write_once(file: Path, content: bytes) -> None:
    if not (file.exists() and file.stat().st_size):
        file.touch(mode=0o600)
        file.write_bytes(content)


def _get_secret_directory() -> Path:
    return user_state_path("noisyrl") / "secrets"
