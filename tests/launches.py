"""A pytest plugin: with `--every-kernel`, a run fails if its tests leave a kernel unlaunched.

A kernel is a call of some `launch` in the source. With PALLAS_KERNELS_ARCH set, the portable tier's
kernels are checked, and otherwise all the rest. Each case's kernels are kept in pytest's cache.
"""

import ast
import collections
import traceback
from pathlib import Path

import pytest

from pallas_kernels.gpu import mosaic
from tests.support import ON_GPU, TARGET

_PACKAGE = Path(mosaic.__file__).parent.parent
_launched = set()  # In the process that runs the tests, since the last one ended.
_reported = {}  # By case, in the process that collects their reports.
_seconds = collections.Counter()
_RECORDS = f"launches/{'portable' if TARGET.portable else 'hopper'}"


def _place(file, line):
    return f"{Path(file).relative_to(_PACKAGE.parent)}:{line}"


def kernels():
    return {
        _place(file, node.lineno)
        for file in _PACKAGE.rglob("*.py")
        if any("sm80" in part for part in file.relative_to(_PACKAGE).parts) == TARGET.portable
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "launch"
    }


def callers():
    """Returns the places in the package that the present call has come through."""
    frames = (f for f in traceback.extract_stack() if f.filename.startswith(f"{_PACKAGE}/"))
    return {_place(frame.filename, frame.lineno) for frame in frames}


def recorded(config):
    """Maps each case of the last run with `--every-kernel` to its "seconds" and its "kernels"."""
    return config.cache.get(_RECORDS, {})


def pytest_addoption(parser):
    parser.addoption("--every-kernel", action="store_true", help="fail unless every kernel runs")


def pytest_configure():
    launch = mosaic.launch

    def recording(body, target, **options):
        if ON_GPU or target.interpret:  # Lowering for an absent GPU runs nothing.
            _launched.update(callers())
        return launch(body, target, **options)

    mosaic.launch = recording


@pytest.fixture(autouse=True)
def report_launches(request):
    yield
    if request.path.parent.name == "kernels":  # These tests compare the result with a reference.
        request.node.user_properties.append(("launched", sorted(_launched)))
    _launched.clear()


def pytest_runtest_logreport(report):
    _seconds[report.nodeid] += report.duration
    if launched := dict(report.user_properties).get("launched"):
        _reported[report.nodeid] = set(launched)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    result = yield
    if not session.config.option.every_kernel or hasattr(session.config, "workerinput"):
        return result
    wanted = kernels()
    records = {
        case: {"seconds": _seconds[case], "kernels": sorted(launched & wanted)}
        for case, launched in _reported.items()
    }
    session.config.cache.set(_RECORDS, records)
    if missing := wanted.difference(*_reported.values()):
        session.shouldfail = f"no test launched the kernel at {', '.join(sorted(missing))}"
        raise session.Failed(session.shouldfail)
    return result
