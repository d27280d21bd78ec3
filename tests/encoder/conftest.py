import pytest

import pallas_kernels as pk
from infer import Encoder
from infer.encoder import packing
from tests.encoder.texts import FOLDER


def single_shape(limit, _):
    return [packing.Shape(2, limit + 8)]


@pytest.fixture
def one_shape(monkeypatch):
    """An encoder that is loaded under it compiles one program."""
    monkeypatch.setattr(packing, "shapes_for", single_shape)


@pytest.fixture(scope="session")
def shared_encoder():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "shapes_for", single_shape)
        return Encoder.load(FOLDER / "xlm-roberta", "float32")


@pytest.fixture
def encoder(shared_encoder):
    with pk.use_implementation("xla"):
        yield shared_encoder
