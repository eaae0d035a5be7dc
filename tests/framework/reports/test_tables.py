import html
import re

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from noisyrl.framework.reports.tables import Table, escape_latex, format_csv, read_csv

NAMES = [
    *("noisy_dqn", "_a_ **b** `c` ~~d~~", "a|b", "a\\|b", "<script>alert(1)</script>", "![x](y)", "&amp; $1$ #"),
    *("=1+1", " @SUM(A1)", "-2", "+x", "'=quoted", "'", "NA", "007", 'a,"b"', "日本語"),
]


def make_table(names):
    return Table("a <title>", pd.DataFrame({"Agent": names, "IQM": ["1.0 [-0.5, 2.0]"] * len(names)}), label_count=1)


@pytest.mark.parametrize("render", [Table.to_html, lambda table: MarkdownIt("js-default").render(table.to_markdown())])
def test_names_are_escaped_in_html_and_markdown(render):
    page = render(make_table(NAMES))
    cells = re.findall(r"<td[^>]*>([^<]*)</td>", page)
    assert [html.unescape(cell).strip() for cell in cells[::2]] == [name.strip() for name in NAMES]
    assert "<title>" not in page


def test_markdown_escaping_is_minimal():
    assert make_table(["noisy_dqn"]).to_markdown().endswith("| noisy_dqn | 1.0 [-0.5, 2.0] |")


def test_latex_is_a_booktabs_tabular():
    assert make_table(["a_b"]).to_latex().splitlines() == [
        "% a <title>",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Agent & IQM \\",
        r"\midrule",
        r"a\_b & 1.0 [$-$0.5, 2.0] \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.parametrize(
    ("name", "escaped"),
    [
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("5% & $1 #2 ^~", r"5\% \& \$1 \#2 \textasciicircum{}\textasciitilde{}"),
        ("[64]", "{}[64]"),
        ("a\n\nb--c lr=1e-05", "a  b-{}-c lr=1e-05"),
    ],
)
def test_names_are_escaped_in_latex(name, escaped):
    assert escape_latex(name) == escaped


def test_text_is_aligned_and_has_no_control_characters():
    assert make_table(["日本語", "a\x1b\nb"]).to_text().splitlines()[1:] == [
        "Agent               IQM",
        "日本語  1.0 [-0.5, 2.0]",
        "a  b    1.0 [-0.5, 2.0]",
    ]


def test_csv_escapes_formulas_and_round_trips(tmp_path):
    frame = pd.DataFrame({"agent": NAMES, "score": np.random.default_rng(0).normal(size=len(NAMES))})
    (file := tmp_path / "a.csv").write_text(format_csv(frame), encoding="utf-8")
    raw_frame = pd.read_csv(file, keep_default_na=False)
    assert not raw_frame["agent"].str.match(r"\s*[=+\-@]").any()
    assert raw_frame["score"].dtype == float
    assert list(read_csv(file)["agent"]) == NAMES
    assert list(map(float, read_csv(file)["score"])) == list(frame["score"])
