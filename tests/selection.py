"""A pytest plugin that chooses the cases of `make test` and of CI, and marks the others."""

import collections

import pytest

from tests import launches

_ROTATION = 12  # CI runs one in this many of the rotated cases.


def pytest_addoption(parser):
    parser.addoption("--commit", help="as in CI: run this hash's share of the slowest cases")
    parser.addoption(
        "--one-case-per-kernel",
        action="store_true",
        help="of tests/kernels, run only the quickest cases that the last --every-kernel run found",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    _mark_slow(items)
    left_out = set()
    if config.option.commit:
        left_out |= _out_of_turn(items, int(config.option.commit, 16))
    if config.option.one_case_per_kernel:
        left_out |= _repeating_a_kernel(items, launches.recorded(config))
    config.hook.pytest_deselected(items=list(left_out))
    # Real models take turns for memory's sake. At the front, they all go to one worker.
    items[:] = sorted(
        (item for item in items if item not in left_out),
        key=lambda item: not item.get_closest_marker("hub"),
    )


def _runs(item):
    return not any(mark.args[0] for mark in item.iter_markers("skipif"))


def _is_of_a_kernel(item):
    return item.path.parent.name == "kernels"


def _mark_slow(items):
    """Marks what needs the hub, and all but an even spread of each sampled test's cases."""
    sampled = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("hub"):
            item.add_marker("slow")
        if _runs(item) and (mark := item.get_closest_marker("sample")):
            sampled[item.function, mark.args[0]].append(item)
    for (_, count), cases in sampled.items():
        chosen = {(2 * i + 1) * len(cases) // (2 * count) for i in range(count)}
        for i in set(range(len(cases))) - chosen:
            cases[i].add_marker("slow")


def _out_of_turn(items, commit):
    """Counting through the cases gives each commit an even share of each test."""
    rotated = [
        item
        for item in items
        if _runs(item)
        and item.get_closest_marker("slow")
        and (_is_of_a_kernel(item) or item.get_closest_marker("rotated"))
    ]
    return {item for i, item in enumerate(rotated) if (i + commit) % _ROTATION}


def _repeating_a_kernel(items, records):
    cases = [item for item in items if _is_of_a_kernel(item)]
    known = [item for item in cases if item.nodeid in records and _runs(item)]
    if not known:
        raise pytest.UsageError("--one-case-per-kernel needs the records of `make test`")
    quickest = {}
    for item in sorted(known, key=lambda item: records[item.nodeid]["seconds"]):
        for kernel in records[item.nodeid]["kernels"]:
            quickest.setdefault(kernel, item)
    return set(cases) - set(quickest.values())
