import os
import signal
import tempfile

import pytest
from hypothesis import settings

from support.federation import ENVIRONMENT, Federation

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# `local` keeps scans and reports in the user's cache, and tests must not.
_CACHE = tempfile.TemporaryDirectory(prefix="neurofed-tests-")
os.environ["XDG_CACHE_HOME"] = ENVIRONMENT["XDG_CACHE_HOME"] = _CACHE.name

# Background jobs and `nohup` ignore these, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def federation(tmp_path):
    """A coordinator of this test's own, with no sites yet."""
    with Federation(tmp_path) as federation:
        yield federation


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Three scripted sites, whose weighted mean adds (10×1 + 30×3 + 60×6) / 100 = 4.6 a round. Site c can misbehave."""
    with Federation(tmp_path_factory.mktemp("scripted")) as federation:
        federation.start_scripted("a", scans=10, adds=1)
        federation.start_scripted("b", scans=30, adds=3)
        federation.start_scripted("c", scans=60, adds=6, faulty=True)
        federation.wait_online("a", "b", "c")
        yield federation
