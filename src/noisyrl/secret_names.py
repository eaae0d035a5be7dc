"""Recognises keys whose values must not be written to runs and reports."""

import re

_SECRET_NAME = re.compile(
    r"(token|password|passwd|passphrase|secret|credentials?|authorization|(api|access|auth|private|secret)[_-]?key)$",
    re.IGNORECASE,
)
_VOCABULARY_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|stop)_token$")


def is_secret_key(key: str) -> bool:
    return any(_SECRET_NAME.search(name) and not _VOCABULARY_TOKEN.search(name) for name in key.split("."))
