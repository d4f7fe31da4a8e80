"""The benchmark that simulates many cores deals tasks out as the team does."""

import pytest

from benchmarks.cores import makespan


@pytest.mark.parametrize(
    ("tasks", "cores", "expected"),
    [
        ([5], 8, 5),
        ([1] * 9, 8, 2),
        ([4, 4, 1, 1], 2, 6),  # The second core takes the first's last task, after its own two.
        ([1, 1, 1, 9], 2, 10),  # A share is taken in order, so a long last task starts late.
    ],
)
def test_makespan(tasks, cores, expected):
    assert makespan(tasks, cores) == expected
