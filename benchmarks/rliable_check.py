"""Compares our IQM, probability of improvement and their intervals with rliable's, on seeded scores.

rliable needs older libraries than the project has, so run this in a separate virtual environment:
`pip install rliable 'pandas<3'`. The checkout's statistics module needs nothing else.
"""

import runpy
import sys
from pathlib import Path

import numpy as np

# The seed count of each agent, the task count, and a maximum score, which produces ties.
CASES = {
    "10 seeds, 1 task": (10, 10, 1, np.inf),
    "5 seeds, 4 tasks": (5, 5, 4, np.inf),
    "7 and 12 seeds, 3 tasks": (7, 12, 3, np.inf),
    "10 seeds, 3 tasks, ties": (10, 10, 3, 1.5),
}
# For both libraries. An IQM of tied scores needs many to converge, and rliable's probability of improvement is slow.
RESAMPLES = {"IQM": 100_000, "improvement": 10_000}
ESTIMATE_TOLERANCE = 1e-12
END_TOLERANCE = 0.05  # of the interval's width: the libraries use different resamples


def generate_scores(case: str) -> tuple[np.ndarray, np.ndarray]:
    """Two agents' skewed scores, as `[seed, task]`."""
    *counts, task_count, max_score = CASES[case]
    generator = np.random.RandomState(0)  # its stream never changes, so the tests can store rliable's results
    first, second = (generator.lognormal(np.arange(task_count) / 4, 0.6, (count, task_count)) for count in counts)
    return np.minimum(first + 0.3, max_score), np.minimum(second, max_score)


def compute_rliable_estimates(first: np.ndarray, second: np.ndarray) -> dict[str, list[float]]:
    from rliable import library, metrics

    np.random.seed(0)  # noqa: NPY002, as rliable resamples with the global generator
    inputs = {
        "IQM": (first, metrics.aggregate_iqm),
        "improvement": ([first, second], metrics.probability_of_improvement),
    }
    estimates = {}
    for name, (data, statistic) in inputs.items():
        values, intervals = library.get_interval_estimates({name: data}, statistic, reps=RESAMPLES[name])
        estimates[name] = [float(values[name]), *intervals[name].ravel()]
    return estimates


def main() -> None:
    statistics = runpy.run_path(str(Path(__file__).parents[1] / "framework/reports/statistics.py"))
    estimate_errors, endpoint_errors = [], []
    print("| Scores | Statistic | noisyrl | rliable |\n|---|---|---|---|")
    for case in CASES:
        first, second = generate_scores(case)
        actual = {
            "IQM": statistics["estimate_iqm"](first.T, RESAMPLES["IQM"]),
            "improvement": statistics["estimate_probability_of_improvement"](
                first.T, second.T, RESAMPLES["improvement"]
            ),
        }
        for name, expected in compute_rliable_estimates(first, second).items():
            errors = np.abs(np.subtract(actual[name], expected))
            estimate_errors.append(errors[0])
            endpoint_errors.append(errors[1:].max() / (expected[2] - expected[1]))
            cells = ["{:.6f} [{:.4f}, {:.4f}]".format(*estimate) for estimate in (actual[name], expected)]
            print(f"| {case} | {name} | {' | '.join(cells)} |", flush=True)
    estimate_error, endpoint_error = np.max(estimate_errors), np.max(endpoint_errors)
    print(f"\nMaximum error: {estimate_error:.1g} in estimates, {endpoint_error:.1%} of the width in interval ends.")
    sys.exit(0 if estimate_error <= ESTIMATE_TOLERANCE and endpoint_error <= END_TOLERANCE else 1)


if __name__ == "__main__":
    main()
