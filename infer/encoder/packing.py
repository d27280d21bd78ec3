"""Packs texts of any lengths into batches of a few shapes.

A row holds several texts end to end, so little of a batch is padding. The attention kernel skips
the blocks between texts, but XLA computes a row's whole square. So a GPU takes long rows of one
length, and a CPU takes the shortest rows that fit.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from infer.encoder.inputs import Input

_TOKENS_PER_TEXT = 8  # A batch has a result for so many tokens. Shorter texts leave it part empty.
_FILL = 0.7  # A shape is taken only if the remaining texts could fill this share of it.


class Shape(NamedTuple):
    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    @property
    def texts(self) -> int:
        """The most texts that a batch holds."""
        return self.tokens // _TOKENS_PER_TEXT

    def __str__(self) -> str:
        return f"{self.rows} × {self.length} tokens"


class Batch(NamedTuple):
    shape: Shape
    members: list[int]  # The indices of its inputs, in the order of its results.
    array: np.ndarray  # The fields of `PackedTexts`, stacked.


def shapes_for(limit: int, platform: str) -> list[Shape]:
    """Returns the shapes to compile, for inputs of up to `limit` tokens."""
    powers = [2**n for n in range(5, max((limit - 1).bit_length(), 5) + 1)]
    if platform == "cpu":
        lengths = [min(length, limit + -limit % 32) for length in powers]
        shapes = {Shape(rows, n) for n in lengths for rows in (1, max(1024 // n, 1))}
    else:
        shapes = {Shape(1, 64), *(Shape(rows, 512) for rows in (1, 4, 16, 64))}
        long = [length for length in powers if length > 512]
        shapes |= {Shape(rows, n) for n in long for rows in (1, max(16384 // n, 1))}
    return sorted(shapes)


def batches(inputs: Sequence[Input], shapes: Sequence[Shape]) -> Iterator[Batch]:
    """Yields batches that hold each input once. A row takes the longest text that still fits."""
    waiting = sorted(range(len(inputs)), key=lambda i: len(inputs[i].ids))
    lengths = [len(inputs[i].ids) or 1 for i in waiting]  # A text of no tokens takes a place too.
    tokens = sum(lengths)
    while waiting:
        shape = _shape(shapes, lengths[-1], tokens)
        members: list[int] = []
        starts = []
        for row in range(shape.rows):
            room = shape.length
            while len(members) < shape.texts and (fitting := bisect.bisect(lengths, room)):
                members.append(waiting.pop(fitting - 1))
                starts.append((row + 1) * shape.length - room)
                room -= lengths.pop(fitting - 1)
            tokens -= shape.length - room
        yield Batch(shape, members, _array(shape, [inputs[i] for i in members], np.array(starts)))


def _shape(shapes: Sequence[Shape], longest: int, tokens: int) -> Shape:
    """Returns the shape with the most rows that the tokens would fill, or else the smallest."""
    fitting = [shape for shape in shapes if shape.length >= longest]
    if filled := [shape for shape in fitting if _FILL * shape.tokens <= tokens]:
        return max(filled, key=lambda shape: (shape.rows, -shape.length))
    return min(fitting, key=lambda shape: shape.tokens)


def _array(shape: Shape, inputs: list[Input], starts: np.ndarray) -> np.ndarray:
    sizes = np.array([len(each.ids) for each in inputs])
    spans = np.diff(starts, append=shape.tokens)  # Each text, with any padding after it.

    def for_each_token(values: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.repeat(np.asarray(values, np.int32), spans)

    positions = np.arange(shape.tokens, dtype=np.int32) - for_each_token(starts)
    is_text = positions < for_each_token(sizes)
    seconds = [shape.tokens if each.second is None else each.second for each in inputs]
    array = np.zeros((4, shape.tokens), np.int32)
    tokens, types, segment_ids, is_pooled = array
    ids = itertools.chain.from_iterable(each.ids for each in inputs)
    tokens[is_text] = np.fromiter(ids, np.int32, sizes.sum())
    types[:] = positions >= for_each_token(seconds)
    segment_ids[:] = for_each_token(2 * np.arange(len(inputs))) + ~is_text
    is_pooled[:] = is_text & (positions >= for_each_token([each.unpooled for each in inputs]))
    return array.reshape(4, *shape)
