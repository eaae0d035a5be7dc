"""The columns of episodes.csv and evals.csv for a config."""

import math
from typing import Any

from noisyrl.envs.info import REDUCTIONS, InfoKey
from noisyrl.errors import UsageError, suggest_name
from noisyrl.framework.config.schema import Config

EPISODE_COLUMNS = ("step", "return", "length", "env")
SCORE_COLUMNS = ("mean_return", "std_return", "min_return", "max_return", "mean_length", "capped")

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def parse_info_keys(config: Config) -> list[InfoKey]:
    keys = [_parse_info_key(item) for item in config.env.info_keys]
    names = [info_key.key for info_key in keys]
    for name in names:
        if name in EPISODE_COLUMNS or names.count(name) > 1:
            raise UsageError(f"env.info_keys: episodes.csv would have two columns named '{name}'.")
    return keys


def get_mean_column(key: str) -> str:
    return f"mean_{key}"


def list_evaluation_columns(config: Config) -> list[str]:
    return [*SCORE_COLUMNS, *(get_mean_column(info_key.key) for info_key in parse_info_keys(config))]


def is_ranked_by_training_metric(config: Config) -> bool:
    """Whether the best checkpoint is chosen by a column of metrics.csv."""
    return config.eval.metric not in list_evaluation_columns(config)


def check_columns(config: Config) -> None:
    """The columns of metrics.csv are unknown until the first update, so they are not checked here."""
    metric = config.eval.metric
    if metric in ("return", "length", *(info_key.key for info_key in parse_info_keys(config))):
        raise UsageError(f"eval.metric={metric} is a per-episode column. Did you mean '{get_mean_column(metric)}'?")


def _parse_info_key(item: Any) -> InfoKey:
    fields = {"key": item} if isinstance(item, str) else item
    if not isinstance(fields, dict) or not isinstance(fields.get("key"), str) or not fields["key"]:
        raise UsageError(
            f"env.info_keys: each item must be a name, or a mapping as in {{key: cost, reduce: sum}}, not {item!r}."
        )
    for name in fields.keys() - set(InfoKey._fields):
        raise UsageError(f"env.info_keys: unknown field '{name}'. {suggest_name(str(name), InfoKey._fields)}")
    info_key = InfoKey(**fields)
    if info_key.key.startswith(_FORMULA_PREFIXES):
        raise UsageError(f"env.info_keys: a spreadsheet would interpret {info_key.key!r} as a formula.")
    if str(info_key.reduce) not in REDUCTIONS:
        raise UsageError(f"env.info_keys: reduce must be one of {', '.join(REDUCTIONS)}, not {info_key.reduce}.")
    default = info_key.default
    if default is not None and not (isinstance(default, int | float) and math.isfinite(default)):
        raise UsageError(f"env.info_keys: default must be a finite number, not {default!r}.")
    return info_key
