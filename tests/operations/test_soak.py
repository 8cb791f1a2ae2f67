import pytest

from tests.operations.soak.run import soak

pytestmark = pytest.mark.slow


def test_a_short_soak(tiny_folder):
    figures, faults = soak(tiny_folder, seconds=7, kills=1)
    assert faults == []
    for name in ("abandoned by the client", "refused as overload", "refused as bad input"):
        assert figures[name] > 0, figures
    assert figures["answered, equal to the solo run"] > 0
    assert figures["streams under way at each kill"][0] > 0
