import pytest

from tests.support import without_ray


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, which is filled in this process."""
    monkeypatch.setenv("RAY_OOD_CACHE", str(tmp_path / "cache"))
    with without_ray():
        yield tmp_path / "cache"
