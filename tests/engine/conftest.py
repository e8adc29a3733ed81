import pytest

from tests.support.stand_in import LIB, library


@pytest.fixture(autouse=True)
def no_background_scan(store_path, request, monkeypatch):
    """It would change the store under a test's eyes. `gpu` and `companion` ask for it."""
    if not {"gpu", "companion"} & set(request.fixturenames):
        monkeypatch.setenv("WARMCONTAINER_PRECOMPILE", "false")


@pytest.fixture
def companion():
    """Leaves `run` its background process, as users have it."""


@pytest.fixture
def with_modules(gpu, make_image):
    """Build an image whose command loads a library of these modules."""

    def build(*modules, files=None, changes=(), **options):
        content = {LIB: library(*modules, **options), **gpu.workload, **(files or {})}
        return make_image(f'CMD ["workload", "{LIB}"]', *changes, files=content)

    return build
