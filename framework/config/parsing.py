"""Parses YAML into plain data, with limits on size and nesting."""

import io
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from noisyrl.errors import UsageError
from noisyrl.secret_names import is_secret_key

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUE_COUNT = 10_000
MAX_INTERPOLATION_COUNT = 20
MAX_INTERPOLATED_LENGTH = 4096

_TAGS = {None, *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "binary", "seq", "map"))}
# YAML 1.1 reads 010 as 8, and 1:30 as 90.
_NON_DECIMAL_NUMBER = re.compile(r"[-+]?(0+[1-7][0-7_]+|[0-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?)")
_STRAY_SPACE = re.compile(r"(^|:)\N{NO-BREAK SPACE}|\N{NO-BREAK SPACE}$")
_PASTE_ARTEFACTS = {
    "\N{NO-BREAK SPACE}": "a no-break space, where YAML needs a plain one",
    "```": "a Markdown code fence, which is not part of the YAML",
}
_KEY = re.compile(r"(?<![\w.-])([\w.-]+)[\"']?[:= ]")
_UNREADABLE_SECRET = "not valid as plain YAML. It may contain a secret, which is not shown. Put quotes around the value"
_PARSE_ERRORS = (yaml.YAMLError, OmegaConfBaseException, ValueError, IndexError)


def read_yaml(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}.") from None
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes, origin: str) -> dict[Any, Any]:
    if len(content) > MAX_BYTES:
        raise UsageError(f"{origin}: a config may have at most {MAX_BYTES // 1024} KiB.")
    try:
        # PyYAML decodes bytes itself, by their byte order mark.
        if not _check_limits(content):
            raise ValueError("expected `key: value` lines, with a space after each colon")
        return _to_container(OmegaConf.load(io.BytesIO(content)))
    except _PARSE_ERRORS as error:
        raise UsageError(f"{origin}: {_hide_secret_line(_describe_error(error), content)}.") from None


def parse_override(text: str) -> tuple[str, Any]:
    key, separator, value = (part.strip() for part in text.partition("="))
    if not (key and separator and value):
        if not separator and _has_secret_key(text):
            text = f"{_KEY.findall(text)[0]} ..."
        raise UsageError(f"The override '{text}' must have the form key=value, with no space around the =.")
    try:
        _check_limits(value)
        return key, _to_container(OmegaConf.from_dotlist([f"value={value}"]))["value"]
    except _PARSE_ERRORS as error:
        if _has_secret_key(text):
            raise UsageError(f"The override of {key}: {_UNREADABLE_SECRET}.") from None
        advice = " Put quotes around an override that has a space in it." if value.endswith((",", ":")) else ""
        raise UsageError(f"The override of {key}: {_describe_error(error).removeprefix('line 1: ')}.{advice}") from None


def _has_secret_key(text: str) -> bool:
    return any(map(is_secret_key, _KEY.findall(text)))


def _hide_secret_line(problem: str, content: bytes) -> str:
    """The description of a syntax error can quote the value."""
    if match := re.match(r"line (\d+): (?=YAML would|the tag|found)", problem):
        line = b"".join(content.splitlines()[int(match[1]) - 1 : int(match[1])])
        if _has_secret_key(line.decode(errors="replace")):
            return match[0] + _UNREADABLE_SECRET
    return problem


def _to_container(parsed: Any) -> Any:
    return OmegaConf.to_container(parsed, resolve=False)


def _check_limits(content: bytes | str) -> bool:
    """Returns True for a mapping. Reads the event stream, so that neither nesting nor aliases are expanded."""
    totals, is_mapping = Counter[str](), None  # of values, characters and interpolations
    anchored: dict[str | None, tuple[Counter[str], int]] = {}  # totals and levels under each anchor
    open_nodes: list[list[Any]] = []  # anchor, totals before it, deepest level inside
    for event in yaml.parse(content, yaml.SafeLoader):
        _check_event(event)
        level = len(open_nodes)
        if isinstance(event, yaml.NodeEvent) and is_mapping is None:
            is_mapping = isinstance(event, yaml.MappingStartEvent)
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, totals.copy(), level])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, totals_before, level = open_nodes.pop()
            anchored[anchor] = (totals - totals_before, level - len(open_nodes))
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == node[0] for node in open_nodes):
                raise ValueError(f"the alias *{event.anchor} contains itself")
            alias_totals, alias_depth = anchored.get(event.anchor, (Counter(), 0))
            totals, level = totals + alias_totals, level + alias_depth
        elif isinstance(event, yaml.ScalarEvent):
            counts = Counter(characters=len(event.value), interpolations=event.value.count("${"))
            if counts["interpolations"] and counts["characters"] > MAX_INTERPOLATED_LENGTH:  # their parser is slow
                raise ValueError(
                    f"a value with an interpolation may have at most {MAX_INTERPOLATED_LENGTH:,} characters"
                )
            anchored[event.anchor] = (counts, 0)
            totals.update(counts)
        totals["values"] += isinstance(event, yaml.NodeEvent)
        if totals["interpolations"] > MAX_INTERPOLATION_COUNT:
            raise ValueError(f"a config may have at most {MAX_INTERPOLATION_COUNT} interpolations")
        if totals["characters"] > MAX_BYTES:
            raise ValueError(f"a config may have at most {MAX_BYTES // 1024} KiB, with its aliases expanded")
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], level)
        if level > MAX_DEPTH or totals["values"] > MAX_VALUE_COUNT:
            raise ValueError(f"a config may have at most {MAX_DEPTH} levels of nesting and {MAX_VALUE_COUNT:,} values")
    return is_mapping is not False


def _check_event(event: Any) -> None:
    lines_before = event.start_mark.line
    location = f"line {lines_before + 1}"
    if getattr(event, "tag", None) not in _TAGS:
        raise ValueError(f"{location}: the tag {event.tag} is not supported. Write a plain value")
    if not isinstance(event, yaml.ScalarEvent) or event.style:
        return
    if _STRAY_SPACE.search(event.value):
        raise ValueError(_find_paste_artefact(event.value, lines_before))
    if _NON_DECIMAL_NUMBER.fullmatch(event.value):
        raise ValueError(
            f"{location}: YAML would read {event.value} as {yaml.safe_load(event.value)}. "
            "Write a number with no leading zero or colon, or quote the string"
        )


def _find_paste_artefact(text: str, lines_before: int = 0) -> str | None:
    """Describes the first artefact of copying `text` from a web page, or returns None."""
    for number, line in enumerate(text.splitlines(), lines_before + 1):
        for artefact, description in _PASTE_ARTEFACTS.items():
            if artefact in line.partition(" #")[0] and not line.startswith("#"):
                return f"line {number}: {description}"
    return None


def _describe_error(error: Exception) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        return f"not UTF-8 text at position {error.position} ({error.reason}). Save the file as UTF-8"
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        problem = "a tab, where YAML needs spaces" if "'\\t'" in str(error.problem) else error.problem
        return _find_paste_artefact(error.problem_mark.buffer or "") or f"line {error.problem_mark.line + 1}: {problem}"
    return str(error).splitlines()[0]
