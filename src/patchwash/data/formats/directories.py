"""TIFF's directories of tags, which EXIF uses too. Values stay raw, so a copy is exact."""

import struct
from io import BytesIO
from typing import NamedTuple

from patchwash.errors import PatchwashError

_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8, 8, 8), 1))
_NESTED = {34665, 34853, 40965}  # EXIF, GPS and interoperability


class Entry(NamedTuple):
    type: int
    value: "bytes | Directory"


Directory = dict[int, Entry]


class Layout:
    """The byte order and offset width that a TIFF header announces."""

    def __init__(self, data: bytes) -> None:
        if data[:2] not in (b"II", b"MM"):
            raise PatchwashError("its tags are damaged")
        self.order = "<" if data[:2] == b"II" else ">"
        big = b"+" in data[2:4]
        self.offset = struct.Struct(self.order + ("Q" if big else "I"))
        self.count = struct.Struct(self.order + ("Q" if big else "H"))
        self.entry = struct.Struct(self.order + ("HHQ8s" if big else "HHI4s"))
        self.first_link = self.offset.size  # where the header names the first directory

    def read(self, data: bytes, start: int | None = None, nested: set[int] = _NESTED) -> Directory:
        """The directory at `start`, or the first. Entries that lead outside `data` are left out."""
        if start is None:
            (start,) = self.offset.unpack_from(data, self.first_link)
        if start + self.count.size > len(data):
            return {}
        (count,) = self.count.unpack_from(data, start)
        start += self.count.size
        end = start + min(count, (len(data) - start) // self.entry.size) * self.entry.size
        entries = {tag: rest for tag, *rest in self.entry.iter_unpack(data[start:end])}
        directory, room = {}, 2 * len(data)  # values may overlap, but not to fill the memory
        for tag, (type, count, field) in entries.items():
            size, (offset,) = _TYPE_BYTES.get(type, 0) * count, self.offset.unpack(field)
            if tag in nested:
                directory[tag] = Entry(type, self.read(data, offset, nested - {tag}))
            elif size and size <= len(field):
                directory[tag] = Entry(type, field[:size])
            elif size and offset + size <= len(data):
                if (room := room - size) < 0:
                    raise PatchwashError("its tags are damaged")
                directory[tag] = Entry(type, data[offset : offset + size])
        return directory

    def append(self, file: BytesIO, directory: Directory, link: int | None) -> tuple[int, int]:
        """Add a directory, named at `link`. Returns its start and the place of its own link."""
        entries = []
        for tag, (type, value) in sorted(directory.items()):
            if isinstance(value, dict):
                type = 4 if self.offset.size == 4 else 16
                value = self.offset.pack(self.append(file, value, None)[0])
            count = len(value) // _TYPE_BYTES[type]
            if len(value) > self.offset.size:
                value = self.offset.pack(_append_aligned(file, value))
            entries.append(self.entry.pack(tag, type, count, value))
        table = self.count.pack(len(entries)) + b"".join(entries)
        start = _append_aligned(file, table + bytes(self.offset.size))
        if link is not None:
            file.seek(link)
            file.write(self.offset.pack(start))
        return start, start + len(table)


def _append_aligned(file: BytesIO, content: bytes) -> int:
    file.write(bytes(file.seek(0, 2) % 2) + content)
    return file.tell() - len(content)
