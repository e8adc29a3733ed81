import pytest


@pytest.fixture(autouse=True)
def no_background_scan(store_path, request, monkeypatch):
    """It would change the store under a test's eyes. `gpu` and `companion` ask for it."""
    if not {"gpu", "companion"} & set(request.fixturenames):
        monkeypatch.setenv("WARMCONTAINER_PRECOMPILE", "false")


@pytest.fixture
def companion():
    """Leaves `run` its background process, as users have it."""
