import shutil

import pytest
from hypothesis import settings

from pictures import DATA
from serving import serving
from steadygaze.bundle import Bundle

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shipped():
    return Bundle.open("cifar10")


@pytest.fixture(scope="session")
def defence(shipped):
    """The shipped networks, whole and in fp32."""
    from steadygaze_training.defence import Defence

    return Defence.from_bundle(shipped, "cuda")


@pytest.fixture(scope="session")
def server():
    """The shipped model and the stored toy, under default settings."""
    with serving("cifar10", DATA / "format-1") as running:
        yield running


@pytest.fixture
def toy(tmp_path):
    """A copy of the stored toy bundle, to change."""
    return shutil.copytree(DATA / "format-1", tmp_path / "toy")
