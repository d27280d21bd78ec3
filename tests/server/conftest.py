import pytest

import pallas_kernels as pk
from tests.infer.engines import small_engine
from tests.server import servers


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return servers.checkpoint(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def server(folder):
    flags = "--max_queue", "16", "--client_timeout", "1", "--cache_tokens", "8192"
    with servers.serving(folder, *flags) as server:
        server.wait_for("Ready")
        yield server


@pytest.fixture(scope="session")
def shared_engine(folder):
    return small_engine(folder, cache_tokens=512)


@pytest.fixture
def engine(shared_engine):
    with pk.use_implementation("xla"):
        yield shared_engine
