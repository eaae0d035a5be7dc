"""Names in any script use an installed font. The tests generate their font, so they need none on the machine."""

import io

import matplotlib
import pytest
import toys
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from written_runs import write_run

import noisyrl
from noisyrl.framework.reports import fonts

pytestmark = pytest.mark.filterwarnings("error:Glyph")
NAME = "智能体"


@pytest.fixture(autouse=True)
def font_directory(tmp_path, monkeypatch):
    """Hides the system's fonts. A font in this directory counts as installed after matplotlib cached its list."""
    manager = font_manager.fontManager
    bundled = [entry for entry in manager.ttflist if entry.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(manager, "ttflist", bundled)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: list(map(str, tmp_path.glob("*.ttf"))))
    yield tmp_path
    fonts._find_families.cache_clear()
    fonts._warn_missing_glyphs.cache_clear()


@pytest.fixture
def runs(tmp_path):
    write_run(tmp_path / "runs/a", {10: 1, 20: 2}, algo=NAME)
    write_run(tmp_path / "runs/b", {10: 2, 20: 3})
    return tmp_path / "runs"


def write_font(file, characters, weight):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 800))
    pen.lineTo((1000, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": file.stem, "styleName": "Regular", "psName": file.stem})
    builder.setupOS2(usWeightClass=weight)
    builder.setupPost()
    builder.save(file)


def test_a_cjk_name_uses_the_installed_fonts_that_have_its_glyphs(runs, font_directory, caplog):
    write_font(font_directory / "First.ttf", NAME[:2], weight=400)
    write_font(font_directory / "Second.ttf", NAME[2:], weight=500)
    (font_directory / "Damaged.ttf").write_text("not a font")
    pdf = io.BytesIO()
    noisyrl.plot(runs, out=runs / "a.png").savefig(pdf, format="pdf")
    assert b"+First" in pdf.getvalue() and b"+Second" in pdf.getvalue()
    assert b"LastResort" not in pdf.getvalue()
    assert caplog.messages == []


def test_missing_glyphs_are_reported_once(runs, caplog):
    for file in ("a.png", "a.pdf"):
        noisyrl.plot(runs, out=runs / file)
    (warning,) = toys.get_log_messages(caplog)
    assert "No installed font" in warning and all(character in warning for character in NAME)


def test_a_report_needs_no_installed_font(runs, caplog):
    assert NAME in noisyrl.report(runs, clips=0).read_text(encoding="utf-8")
    assert toys.get_log_messages(caplog) == []


def test_long_cjk_names_fit_the_figure(tmp_path, font_directory):
    write_font(font_directory / "Wide.ttf", NAME, weight=400)
    for count in (4, 5, 12):
        write_run(tmp_path / f"runs/{count}", {10: 1}, algo=NAME * count)
    figure = noisyrl.plot(tmp_path / "runs", width=3.25)
    figure.draw_without_rendering()
    assert figure.legends[0].get_window_extent().width <= figure.bbox.width
