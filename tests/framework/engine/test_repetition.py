import pytest
import torch

from noisyrl.framework.engine.routine import Engine, Routine


@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_each_repetition_has_its_own_random_numbers(engine):
    ring, cursor = torch.zeros(12, 2), torch.zeros(1, dtype=torch.int64)

    def append_row():
        ring.index_copy_(0, cursor, torch.rand(1, 2))
        cursor.add_(1)
        return []

    routine = Routine(append_row, Engine(engine), torch.Generator().manual_seed(0), "the test", {}, [ring], 3)
    for _ in range(4):
        routine(3)
    assert cursor.item() == 12
    assert len(ring.unique()) == 24
