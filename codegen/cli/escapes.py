"""Backslash escapes in arguments, as llama.cpp reads them."""

import os
import re

ESCAPE = re.compile(rb"""\\(?:x([0-9a-fA-F]{2})|([nrt'"\\]))""")
LETTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def unescape(argument: str) -> str:
    r"""Replace \n, \r, \t, \', \", \\ and \xHH, which is one byte of UTF-8. Other backslashes stay."""

    def meaning(escape: re.Match[bytes]) -> bytes:
        digits, letter = escape.groups()
        return bytes([int(digits, 16)]) if digits else LETTERS.get(letter, letter)

    return os.fsdecode(ESCAPE.sub(meaning, os.fsencode(argument)))
