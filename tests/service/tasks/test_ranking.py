import numpy as np
import pytest

from service.tasks.ranking import classification


@pytest.mark.parametrize("length", [7, 1000, 2_500_000])
def test_the_best_values_come_first_and_of_equal_ones_the_lower_index(length):
    rows = np.random.default_rng(0).integers(0, length // 3, (2, length)).astype("float32")
    rows[:, 1] = np.nan
    listed = classification(rows, 5, True, {})
    indices = [[int(entry.split(":")[1]) for entry in row] for row in listed]
    assert indices == np.argsort(-rows, kind="stable")[:, :5].tolist()
