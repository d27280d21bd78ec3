"""The script for compute-sanitizer, which only a GPU can run, must reach every kernel."""

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels.gpu import mosaic
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.target import as_gpu
from tests import launches, ragged
from tests.support import TARGET


@pytest.mark.slow
def test_it_launches_every_kernel(monkeypatch):
    launched = set()
    launch = mosaic.launch

    def recording(*arguments, **options):
        launched.update(launches.callers())
        return launch(*arguments, **options)

    monkeypatch.setattr(mosaic, "launch", recording)
    monkeypatch.setattr(ragged, "ON_GPU", True)
    jax.clear_caches()  # A kernel that is traced already would not be launched again.
    with as_gpu(TARGET.capability), pk.use_implementation("pallas"), standard_promotion():
        jax.eval_shape(lambda: [list(case()) for case in ragged.CASES])
    assert sorted(launches.kernels() - launched) == []
