import pytest

from benchmarks.service.server import serving


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A bare `bentoml serve`, with two workers."""
    with serving(tmp_path_factory.mktemp("server"), workers=2) as process:
        yield process
