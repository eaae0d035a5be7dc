import numpy as np
import pytest

from noisyrl.framework.components.outliers import OutlierFilter


def filter_values(values, chunk_size=1, margin=0):
    return OutlierFilter.create_empty(1).filter_values(np.array([values], float), chunk_size, margin)[1][0].tolist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 1, 1, 2, 90, 99], [1, 1, 1, 2, 2, 2]),
        ([1, 1, 1, 80, 90, 99], [1, 1, 1, 80, 80, 80]),
        ([-99, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]),
        ([1, 2, 3, 99], [1, 2, 3, 99]),  # too few chunks to filter
    ],
)
def test_the_range_ends_at_the_third_most_extreme_value(values, expected):
    assert filter_values(values) == expected


def test_a_burst_within_a_chunk_is_one_occurrence():
    assert filter_values([0, 1, 2] * 5 + [99] * 3, chunk_size=3) == [0, 1, 2] * 5 + [2] * 3


def test_values_within_the_margin_are_kept():
    """The range is 0 to 2, so the limits are -20 and 22."""
    assert filter_values([0, 2] * 3 + [22, 23, -20, -21], margin=10)[6:] == [22, 2, -20, 0]


def test_occurrences_accumulate_across_calls_for_each_feature():
    outlier_filter, maxima = OutlierFilter.create_empty(2), []
    for spikes in ([50, 0], [50, 0], [50, 50]):
        outlier_filter, values = outlier_filter.filter_values(np.c_[np.zeros((2, 5)), spikes], 1, 0)
        maxima.append(values.max(1).tolist())
    assert maxima == [[0, 0], [0, 0], [50, 0]]
