"""Finds installed fallback fonts for characters that a figure's font lacks."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.font_manager import FontEntry
from matplotlib.text import Text

from noisyrl.framework.console import suppress_log_warnings

log = logging.getLogger(__name__)

_PLACEHOLDER_FAMILY = "lastresort"  # it maps every character to a box


@contextmanager
def use_fallback_fonts(figure: Figure) -> Iterator[None]:
    """Add fallback font families to the texts of `figure`, and warn about characters that no font has."""
    missing_by_text = {
        text: missing
        for text in figure.findobj(Text)
        if not text.get_text().isascii()
        and (missing := _find_missing_glyphs(text.get_text(), font_manager.findfont(text.get_fontproperties())))
    }
    if not missing_by_text:
        yield
        return
    # Matplotlib logs each font that has no regular weight, and warns once per missing glyph.
    with suppress_log_warnings("matplotlib.font_manager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        families, unavailable = _find_families(frozenset().union(*missing_by_text.values()))
        for text in missing_by_text:
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
        if unavailable and rcParams["svg.fonttype"] != "none":  # with "none", the viewer's fonts draw the text
            _warn_missing_glyphs("".join(sorted(unavailable)))
        yield


@cache  # once per process, however many figures have these characters
def _warn_missing_glyphs(characters: str) -> None:
    log.warning(
        "No installed font has the characters '%s', so the plot shows boxes for them. Install one that does, such as "
        "Noto Sans CJK for Chinese, Japanese and Korean (apt install fonts-noto-cjk).",
        characters,
    )


def _find_missing_glyphs(characters: Iterable[str], path: str) -> frozenset[str]:
    font = font_manager.get_font(path)
    return frozenset(char for char in characters if char.isprintable() and not font.get_char_index(ord(char)))


@cache
def _find_families(characters: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """Return the families that cover `characters`, widest coverage first, and the uncovered characters."""
    missing_by_family: dict[str, frozenset[str]] = {}
    for entry in _list_fonts():
        if entry.name not in missing_by_family:
            with suppress(OSError, RuntimeError):  # a font file that was removed or is damaged
                path = font_manager.FontPath(entry.fname, entry.index)
                missing_by_family[entry.name] = _find_missing_glyphs(characters, path)
    families = []
    for family, missing in sorted(missing_by_family.items(), key=lambda item: len(item[1])):
        if characters - missing:
            families.append(family)
            characters &= missing
    return families, characters


def _list_fonts() -> Iterator[FontEntry]:
    """Yield upright fonts, regular and sans-serif first, including those missing from Matplotlib's cache."""
    manager = font_manager.fontManager
    for path in sorted(set(font_manager.findSystemFonts()) - {entry.fname for entry in manager.ttflist}):
        with suppress(OSError, RuntimeError):  # also bitmap fonts, which matplotlib cannot scale
            manager.addfont(path)
    for entry in sorted(
        manager.ttflist,
        key=lambda entry: (manager.score_weight(400, entry.weight), "Sans" not in entry.name, entry.name),
    ):
        if entry.style == "normal" and _PLACEHOLDER_FAMILY not in entry.name.lower().replace(" ", ""):
            yield entry
