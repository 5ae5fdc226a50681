import pytest

from tests.deferred_device import DeferredDevice


@pytest.fixture(params=["deferred", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A scheduler must wait for its streams, so its tests get streams that do nothing until it does."""
    return DeferredDevice() if request.param == "deferred" else request.getfixturevalue("cuda")
