"""Hiding the names inside object files, as objcopy would: zig ships no tool that does."""

import struct
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

PREFIX = "rowloom_private_"


class _Object:
    """The global symbols of a little-endian 64-bit object. An entry starts with the offset of its name."""

    mangling = ""  # what precedes a C name
    entries: range
    strings: bytearray

    def __init__(self, content: bytes) -> None:
        self.content = bytearray(content)

    def read(self, layout: str, at: int) -> tuple[int, ...]:
        return struct.unpack_from("<" + layout, self.content, at)

    def is_global(self, entry: int) -> bool:
        raise NotImplementedError

    def is_defined(self, entry: int) -> bool:
        raise NotImplementedError

    def hide(self, entry: int) -> None:
        raise NotImplementedError

    def place_strings(self, at: int) -> None:
        raise NotImplementedError

    def symbols(self) -> Iterator[tuple[int, str]]:
        for entry in filter(self.is_global, self.entries):
            (start,) = self.read("I", entry)
            yield (
                entry,
                self.strings[start : self.strings.index(0, start)].decode().removeprefix(self.mangling),
            )

    def renamed(self, names: set[str]) -> bytes:
        """The file with these symbols hidden and prefixed. A longer table of names goes at its end."""
        for entry, name in self.symbols():
            if name in names:
                struct.pack_into("<I", self.content, entry, len(self.strings))
                self.strings += f"{self.mangling}{PREFIX}{name}\0".encode()
                if self.is_defined(entry):
                    self.hide(entry)
        self.place_strings(len(self.content))
        return bytes(self.content + self.strings)


class _Elf(_Object):
    SHT_SYMTAB, STV_HIDDEN = 2, 2

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        first, size, count = self.read("40xQ10xHH", 0)
        sections = range(first, first + size * count, size)
        table = next(at for at in sections if self.read("4xI", at) == (self.SHT_SYMTAB,))
        start, length, link = self.read("24xQQI", table)
        self.entries, self._extent = range(start, start + length, 24), sections[link] + 24
        start, length = self.read("QQ", self._extent)
        self.strings = self.content[start : start + length]

    def is_global(self, entry: int) -> bool:
        return self.content[entry + 4] >> 4 != 0

    def is_defined(self, entry: int) -> bool:
        return self.read("6xH", entry) != (0,)

    def hide(self, entry: int) -> None:
        self.content[entry + 5] = self.content[entry + 5] & ~3 | self.STV_HIDDEN

    def place_strings(self, at: int) -> None:
        struct.pack_into("<QQ", self.content, self._extent, at, len(self.strings))


class _MachO(_Object):
    LC_SYMTAB, N_EXT, N_TYPE, N_PEXT = 2, 0x01, 0x0E, 0x10
    mangling = "_"

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        command = 32
        while self.read("I", command) != (self.LC_SYMTAB,):
            command += self.read("4xI", command)[0]
        first, count, start, length = self.read("8x4I", command)
        self.entries, self._extent = range(first, first + 16 * count, 16), command + 16
        self.strings = self.content[start : start + length]

    def is_global(self, entry: int) -> bool:
        return bool(self.content[entry + 4] & self.N_EXT)

    def is_defined(self, entry: int) -> bool:
        return bool(self.content[entry + 4] & self.N_TYPE)

    def hide(self, entry: int) -> None:
        self.content[entry + 4] |= self.N_PEXT

    def place_strings(self, at: int) -> None:
        struct.pack_into("<II", self.content, self._extent, at, len(self.strings))


def keep_private(objects: Sequence[Path], exports: Sequence[str], folder: Path) -> list[Path]:
    """Copies in `folder`, in which all that the objects define is private unless a pattern matches it."""
    files = [
        (_Elf if data.startswith(b"\x7fELF") else _MachO)(data) for data in map(Path.read_bytes, objects)
    ]
    defined = {name for file in files for entry, name in file.symbols() if file.is_defined(entry)}
    private = {name for name in defined if not any(fnmatchcase(name, pattern) for pattern in exports)}
    folder.mkdir(exist_ok=True)
    copies = [folder / f"{index}.o" for index in range(len(files))]
    for file, copy in zip(files, copies, strict=True):
        copy.write_bytes(file.renamed(private))
    return copies
