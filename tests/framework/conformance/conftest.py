import pytest


@pytest.fixture(autouse=True)
def _disable_curves(no_curves):
    """Each check trains complete runs, which would plot curves."""
