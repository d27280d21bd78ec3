import collections

from infer.server.pacing import Pacer


class State:
    completion = None


def events_by_step(pacer, states, steps, seconds):
    for step in range(1, steps + 1):
        for state in states:
            pacer.note(state)
        yield pacer.take(step * seconds)


def test_few_streams_send_after_every_step():
    states = [State() for _ in range(40)]
    assert list(events_by_step(Pacer(), states, 3, 1e-3)) == [states] * 3


def test_many_streams_take_turns_but_begin_and_end_at_once():
    pacer, states = Pacer(), [State() for _ in range(256)]
    first, *later = events_by_step(pacer, states, 41, 0.01)
    assert first == states
    assert {len(due) for due in later} == {52}
    events = collections.Counter(each for due in later for each in due)
    assert min(events[each] for each in states) == 8

    for state in states:
        state.completion = "ended"
        pacer.note(state)
    assert pacer.take(0.41) == states
    assert not pacer.has_news and pacer.take(9) == []


def test_dearer_events_are_sent_less_often():
    pacer, states = Pacer(), [State() for _ in range(256)]
    pacer.record(10**6, 240.0)
    assert len([*events_by_step(pacer, states, 2, 0.01)][-1]) == 13
