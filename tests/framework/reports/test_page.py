"""Opens reports in headless Chromium."""

import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from tiny_runs import USER_MODULE_SOURCE, WALK_SETTINGS, train
from written_runs import write_run

import noisyrl
from noisyrl.framework.reports import clips
from noisyrl.framework.reports.comparison import Comparison
from noisyrl.framework.runs.entries import Entry, read_entries
from noisyrl.framework.runs.manifest import Group, Manifest

STORED_RUNS = Path(__file__).parents[2] / "stored_runs/v1"
MARKUP = '"></pre></text></title><img src=x onerror=alert(1)><script>alert(2)</script>{{ 6 * 7 }} $\\x$ \u5b66\u7fd2'
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

pytestmark = pytest.mark.usefixtures("no_curves")


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium")
    assert executable, "These tests need chromium on the PATH. On Debian: sudo apt-get install chromium"
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_report(browser):
    """Asserts that a page loads its images without errors, scripts or requests, and fits 360 and 1280 pixels."""
    context = browser.new_context(offline=True)

    def open_page(file):
        page, unexpected_events, requests = context.new_page(), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda payload: unexpected_events.append(payload))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
        for width in (360, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        assert unexpected_events == []
        assert page.locator("script, [onerror]").count() == 0
        return page

    yield open_page
    context.close()


def read_table_rows(page, section):
    rows = page.locator(f"{section} table").first.locator("tbody tr")
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def write_two_agents(directory, algo="dqn", env="Mine-v0"):
    for seed in range(4):
        write_run(directory / f"a{seed}", {10: 0, 20: 10 + seed}, algo=algo, env=env, seed=seed, lr=0.5)
        write_run(directory / f"b{seed}", {10: 0, 20: seed}, algo="ppo", env=env, seed=seed, lr=0.25)


def test_a_run_report_has_curves_config_versions_and_a_playable_clip(tmp_path, open_report, cli, monkeypatch):
    monkeypatch.setattr(clips, "CLIP_SECONDS", 0.5)
    run = shutil.copytree(STORED_RUNS / "noisy_dueling_dqn", tmp_path / "run")
    assert cli("report", run).out == f"{run / 'report.html'}\n"
    page = open_report(Path(shutil.move(run / "report.html", tmp_path)))
    assert page.inner_text("h1") == "noisy_dueling_dqn on CartPole-v1"
    assert "mean return 9.5 on fresh episodes" in page.inner_text("#outcome")
    assert page.locator("#curves img").count() == 4
    assert page.text_content("#settings pre") == (run / "config.yaml").read_text()
    assert ["torch", "2.13.0+cpu"] in read_table_rows(page, "#versions")
    play_script = "async video => { await video.play(); return [video.videoWidth, video.duration] }"
    assert page.locator("video").evaluate(play_script) == [600, pytest.approx(0.5, abs=0.05)]


def test_a_comparison_report_shows_verdicts_and_failures_and_escapes_markup(tmp_path, open_report):
    write_two_agents(tmp_path / "trained", algo=MARKUP, env=f"env{MARKUP}")
    settings = read_entries(tmp_path / "trained/b0")[0].settings | {"algo.name": "sac", f"algo.{MARKUP}": MARKUP}
    group = Group("sac", "sac", "sac", settings, [7], {"7": f"Traceback\nValueError: {MARKUP}"})
    directory = tmp_path / "<b>grid"
    directory.mkdir()
    Manifest(directory, [group], ["../trained"]).write()

    page = open_report(noisyrl.report(directory, clips=0))
    assert page.inner_text("h1") == "<b>grid"
    assert page.locator("#verdicts li").all_text_contents() == Comparison(read_entries(directory)).verdicts
    scores = {row[0]: (row[1], row[2].split()[0]) for row in read_table_rows(page, "#scores")}
    assert scores == {"sac": ("0 of 1", "n/a"), MARKUP: ("4", "11.50"), "ppo": ("4", "1.50")}
    assert page.text_content("#failures pre") == f"Traceback\nValueError: {MARKUP}"
    assert ["algo.lr", "0.25", "0.5", "0.25"] in read_table_rows(page, "#settings")
    assert [f"algo.{MARKUP}", MARKUP, "-", "-"] in read_table_rows(page, "#settings")
    assert page.locator("#clips").count() == 0
    assert page.locator("img").count() == 3

    page.goto(page.locator("img").first.get_attribute("src"))  # as a document, an SVG could run a script
    assert page.locator("script, img").count() == 0
    assert MARKUP.replace(" ", "") in "".join(page.locator("text").all_text_contents()).replace(" ", "")


@pytest.mark.parametrize("seeds", [[0], [0, 1]])
def test_a_report_is_written_if_all_runs_failed_at_startup(tmp_path, open_report, seeds):
    group = Group("a", "a", "a", {"env.id": "Mine-v0"}, seeds, dict.fromkeys(map(str, seeds), "No licence"))
    Manifest(tmp_path, [group]).write()
    page = open_report(noisyrl.report(tmp_path))
    assert page.locator("#failures pre").all_text_contents() == ["No licence"] * len(seeds)


def test_the_config_of_an_unfinished_run_is_escaped(tmp_path, open_report):
    page = open_report(noisyrl.report(write_run(tmp_path / "a", {}, algo=MARKUP), clips=0))
    assert page.title() == f"{MARKUP} on Mine-v0 - noisyrl report"
    assert "not finished" in page.inner_text("#outcome")
    assert page.text_content("#settings pre") == (tmp_path / "a/config.yaml").read_text(encoding="utf-8")


def test_recording_another_users_run_requires_trust(tmp_path, open_report, switch_user, unload_modules, monkeypatch):
    monkeypatch.setattr(clips, "CLIP_SECONDS", 0.1)
    (tmp_path / "foreign_env.py").write_text(USER_MODULE_SOURCE)
    run = train(tmp_path / "a", {"env.id": f"{tmp_path / 'foreign_env.py'}:Pole"}, "dqn")
    (tmp_path / "foreign_env.imported").unlink()
    unload_modules()
    switch_user()
    assert "add --trust" in open_report(noisyrl.report(run)).inner_text("#clips .problem")
    assert not (tmp_path / "foreign_env.imported").exists()
    assert "<video" in noisyrl.report(run, trust=True).read_text()


def test_a_missing_renderer_or_extra_is_the_clip_error(tmp_path, monkeypatch):
    (entry,) = read_entries(train(tmp_path / "a", WALK_SETTINGS, "dqn"))
    assert "rgb_array" in clips.record_clip(entry, trust=False).error
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert "pip install 'noisyrl[video]'" in clips.record_clip(entry, trust=False).error


def test_median_runs_are_ordered_by_rank_within_task():
    scores = {("a", "T"): [9, 1, 2], ("b", "T"): [5, np.nan, 4, 3], ("a", "U"): [0], ("b", "U"): [np.nan]}
    run_scores = {
        Entry(*names, seed, Path(), "finished"): score for names in scores for seed, score in enumerate(scores[names])
    }
    selected = clips.select_median_runs(list(run_scores), run_scores)
    assert [(entry.agent, entry.task, entry.seed) for entry in selected] == [
        ("b", "T", 2),
        ("a", "U", 0),
        ("a", "T", 2),
    ]


def test_report_reuses_saved_comparison_options_and_limits_clips(tmp_path, open_report):
    write_two_agents(tmp_path)
    saved = Comparison(read_entries(tmp_path), "return", "min", threshold=-3)
    saved.save(tmp_path)
    page = open_report(noisyrl.report(tmp_path, clips=1))
    assert page.locator("#scores h3").first.inner_text() == "return (lower is better)"
    assert page.locator("#verdicts li").all_text_contents() == saved.verdicts
    assert read_table_rows(page, "#scores")[0][3] == "-3"
    assert page.locator("figcaption").all_text_contents() == ["ppo on Mine-v0, seed 2"]


def test_an_unrelated_html_file_is_not_overwritten(tmp_path, cli):
    user_file = write_run(tmp_path / "a", {10: 1}) / "report.html"
    user_file.write_text("<p>My notes")
    result = cli("report", tmp_path / "a")
    assert (result.status, user_file.read_text()) == (2, "<p>My notes")
    assert "would be lost" in result.err


def test_memory_does_not_grow_with_the_number_of_runs(tmp_path):
    rows = "step,return\n" + "".join(f"{step},1\n" for step in range(50_000))

    def measure_peak_bytes(seeds):
        for seed in seeds:
            (write_run(tmp_path / str(seed), {50_000: 1}, seed=seed) / "episodes.csv").write_text(rows)
        tracemalloc.start()
        try:
            noisyrl.curve_table(tmp_path, metric="return", points=2)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    two_run_peak_bytes = measure_peak_bytes(range(2))
    assert measure_peak_bytes(range(2, 12)) < 1.5 * two_run_peak_bytes
