import sys

import pytest

from noisyrl.framework.console import make_progress_bar


@pytest.mark.parametrize(("is_terminal", "is_shown"), [(True, True), (True, False), (False, True)])
def test_progress_bar_renders_only_in_a_terminal_despite_force_color(capsys, monkeypatch, is_terminal, is_shown):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with make_progress_bar(is_shown=is_shown, transient=True) as bar:
        bar.add_task("Working")
    output = capsys.readouterr().err
    assert "Working" in output if is_terminal and is_shown else output == ""
