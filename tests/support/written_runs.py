"""Writes synthetic run directories, for tests that need no training."""

import json

import pandas as pd
import yaml


def write_run(
    directory,
    evals,
    *,
    algo="dqn",
    env="Mine-v0",
    seed=0,
    seconds_per_step=0.1,
    episodes=None,
    metrics=None,
    column="mean_return",
    config=None,
    summary=None,
    **settings,
):
    """`evals` and `episodes` map steps to returns, and `metrics` maps a column to a value for each evaluation.

    `column` names the evaluations' values. `config` and `summary` add to those files, and `settings` to `algo`.
    """
    directory.mkdir(parents=True)
    config = {"algo": {"name": algo, **settings}, "env": {"id": env}, "train": {"seed": seed}} | (config or {})
    (directory / "config.yaml").write_text(yaml.safe_dump(config, allow_unicode=True), encoding="utf-8")
    returns = pd.Series(evals, dtype=float)
    episodes = returns if episodes is None else pd.Series(episodes, dtype=float)
    time_columns = {"step": returns.index, "train_seconds": returns.index * seconds_per_step}
    tables = {
        "evals": time_columns | {column: returns, "min_return": returns - 1, "max_return": returns + 1},
        "metrics": time_columns | (metrics or {}),
        "episodes": {"step": episodes.index, "return": episodes, "length": 1, "env": 0},
    }
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(directory / f"{name}.csv", index=False)
    if evals:
        steps = max(evals)
        defaults = {"steps": steps, "updates": 1, "workers": 0, "engine": "eager", "best_step": steps}
        defaults |= {
            f"{part}_seconds": steps * seconds_per_step
            for part in ("train", "total", "collect", "learn", "eval", "checkpoint")
        }
        defaults |= {"best_return": returns.max(), "versions": {"noisyrl": "0.1.0", "torch": "2.13.0"}}
        defaults |= {"best_score": {}, "best_by": {"metric": "mean_return", "goal": "max"}, "changes": []}
        defaults |= {"code_hashes": {}, "code_sources": {"files": {}, "of_env": []}}
        (directory / "summary.json").write_text(json.dumps(defaults | (summary or {})))
    return directory
