import numpy as np

from infer.engine.device.page_tables import PageTables
from infer.engine.device.programs import TableChanges
from infer.engine.limits import Limits, PoolSize


def test_the_device_has_every_entry_whether_or_not_the_changes_fit():
    tables = PageTables(Limits((PoolSize(99), PoolSize(99, window=8)), 4, 40, 5, (8,)))
    random = np.random.default_rng(0)
    device = None
    sent_whole = []
    for step in range(200):
        if step % 50 == 49:
            tables.forget()
            device = None
        slots = random.permutation(5)[: random.integers(1, 6)]
        rows = [random.integers(2, size=(len(slots), random.integers(n))) for n in tables.widths]
        changes = TableChanges(*np.zeros((2, 6), np.int32))
        whole = tables.update(slots, rows, changes)
        sent_whole.append(whole is not None)
        device = device if whole is None else whole
        inside = changes.places < device.size
        device.flat[changes.places[inside]] = changes.pages[inside]
        for first, expected in zip((0, tables.widths[0]), rows, strict=True):
            assert (device[slots, first : first + expected.shape[1]] == expected).all()
    assert 50 < sum(sent_whole) < 150
