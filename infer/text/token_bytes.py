"""The bytes that each token adds to a text, which may be only part of a character."""

import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes these bytes as themselves, and the others as U+0100 and up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def token_bytes(backend: tokenizers.Tokenizer, count: int) -> list[bytes]:
    """Returns the bytes of each id below `count`.

    A special token gives its name, and an unused id nothing.
    """
    # Each is decoded after another token, since a text's first one can lose its leading space.
    first = next(i for i in range(count) if backend.decode([i]).strip(" \ufffd"))
    known = len(backend.decode([first]))
    texts = backend.decode_batch([[first, i] for i in range(count)], skip_special_tokens=False)
    return [
        _undecodable(backend.id_to_token(i) or "") if "\ufffd" in text else text[known:].encode()
        for i, text in enumerate(texts)
    ]


def _undecodable(name: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(match[1])
    return bytes(map(_BYTE_OF.__getitem__, name)) if {*name} <= _BYTE_OF.keys() else name.encode()
