"""Shares sequences out among rows of one length."""

import bisect
from collections.abc import Sequence

import numpy as np


def pack(lengths: Sequence[int] | np.ndarray, capacity: int) -> list[list[int]]:
    """Returns each row's sequences. From the longest down, each joins the fullest row it fits."""
    rows: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}  # Rows, by how many tokens they have room for.
    rooms: list[int] = []  # The keys of `with_room`, in order.
    for index in np.argsort(np.negative(lengths), stable=True).tolist():
        length = int(lengths[index])
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            room = capacity
            row: list[int] = []
            rows.append(row)
        else:
            row = with_room[room := rooms[place]].pop()
            if not with_room[room]:
                del with_room[rooms.pop(place)]
        row.append(index)
        if (room := room - length) not in with_room:
            bisect.insort(rooms, room)
        with_room.setdefault(room, []).append(row)
    return rows
