"""Figure style and saving."""

import io
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure

from noisyrl.framework.reports.fonts import use_fallback_fonts
from noisyrl.framework.runs.files import replace_atomically

FONT_SIZE = 8
STYLE: Any = {
    "font.size": FONT_SIZE,
    "axes.titlesize": FONT_SIZE + 1,
    "figure.titlesize": FONT_SIZE + 2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "legend.columnspacing": 1.2,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "text.parse_math": False,  # a dollar sign in a name stays text
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "svg.hashsalt": "noisyrl",  # deterministic output
}

# The Okabe-Ito colour-blind-safe palette without yellow, which has low contrast on white.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", (0, (4, 1.5)), (0, (5, 1.2, 1, 1.2)), (0, (1, 1.2)))
_MARKERS = "os^DvPX<>"
_METADATA_BY_SUFFIX: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
IMAGE_SUFFIXES = tuple(_METADATA_BY_SUFFIX)


class PaperFigure(Figure):
    """Applies `STYLE` in `savefig` too, because matplotlib reads some rcParams only when saving."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with rc_context(STYLE), use_fallback_fonts(self):
            super().savefig(*args, **kwargs)

    def draw(self, renderer: RendererBase) -> None:
        with use_fallback_fonts(self):
            super().draw(renderer)

    def _repr_png_(self) -> bytes:
        """Display in a notebook without pyplot."""
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=120)
        return image.getvalue()


def get_line_style(index: int) -> dict[str, Any]:
    """The cycle lengths are coprime, so the first 252 styles are distinct, and lines also differ in greyscale."""
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }


def save_figure(figure: Figure, file: Path, dpi: float) -> None:
    with replace_atomically(file) as temporary_file:
        figure.savefig(temporary_file, dpi=dpi, metadata=_METADATA_BY_SUFFIX[file.suffix.lower()])
