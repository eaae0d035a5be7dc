"""docs/results.md matches its committed CSV files, and the study treats both agents of a pair equally."""

import math

from pages import read_page

from noisyrl.framework.config.fields import iterate_settings
from noisyrl.framework.config.resolve import load_config

EXPLORATION_KEY_PREFIXES = (
    "algo.name",
    "algo.noise",
    "algo.sigma0",
    "algo.epsilon_",
    "algo.index_",
    "algo.plain_layers",
    "algo.policy_sigma_",
)


def test_tables_match_the_committed_csv_files(import_benchmark):
    for table in import_benchmark("results").format_tables():
        assert table in read_page("docs/results.md")


def test_every_plot_is_regenerated(import_benchmark, tmp_path):
    import_benchmark("results").save_plots(tmp_path)
    page = read_page("docs/results.md")
    assert [file.name for file in tmp_path.iterdir() if f"(results/{file.name})" not in page] == []
    assert len(list(tmp_path.iterdir())) == page.count(".png)")


def test_agents_of_a_study_differ_only_in_exploration(import_benchmark):
    for tasks, agents, _ in import_benchmark("claim").STUDIES.values():
        for task in tasks.values():
            baseline, *others = (
                {(entry.key, str(entry.value)) for entry in iterate_settings(load_config(agent | task))}
                for agent in agents.values()
            )
            for differing in ({key for key, _ in baseline ^ other} for other in others):
                assert "algo.noise" in differing
                expected = {"algo.lr"} if "a3c" in agents else set()  # which the page states
                assert {key for key in differing if not key.startswith(EXPLORATION_KEY_PREFIXES)} == expected


def test_margin_uses_students_t_distribution(import_benchmark):
    # 1, 2 and 3 have a standard error of 1 / sqrt(3), and t is 4.303 at two degrees of freedom.
    assert import_benchmark("results").format_with_margin(2, math.sqrt(2 / 3), 3) == "2.0 ± 2.5"
