"""Makes a job of many ranks from a recorded one, to measure the analyzer and the page at scale.

    python bench/replicate.py TRACE_FOLDER OUT_FOLDER RANKS

The last recorded rank is repeated. Only the rank and the size in World and Group events are changed; the layout is in
docs/trace-format.md.
"""

from __future__ import annotations

import functools
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HEADER = struct.Struct("<8sIIII224s8x")  # Without the tail's checksum, which is optional.
BLOCK_HEADER = struct.Struct("<II")
WORLD, GROUP = 15, 16
HAS_FIELDS = 1 << 30


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


@functools.lru_cache(8)
def checksum(payload: bytes) -> int:
    state = 2166136261
    for byte in payload:
        state = (state ^ byte) * 16777619 & 0xFFFFFFFF
    return state


@dataclass
class Cursor:
    stored: bytes
    at: int = 0

    def done(self) -> bool:
        return self.at >= len(self.stored)

    def take(self, count: int) -> bytes:
        self.at += count
        return self.stored[self.at - count : self.at]

    def number(self) -> int:
        byte = self.take(1)[0]
        return byte if byte < 0x80 else byte & 0x7F | self.number() << 7


def events_of(stored: bytes) -> Iterator[tuple[list[int], bytes]]:
    cursor = Cursor(stored)
    while not cursor.done():
        fields = [cursor.number() for _ in range(7)]
        operands = cursor.at
        for _ in ("inputs", "outputs"):
            for _ in range(cursor.number()):
                cursor.number()
        if fields[1] & HAS_FIELDS:
            cursor.take(cursor.number())
        yield fields, stored[operands : cursor.at]


@functools.cache
def declares_membership(stored: bytes) -> bool:
    return any(fields[0] in (WORLD, GROUP) for fields, _ in events_of(stored))


@dataclass
class Member:
    rank: int
    size: int
    recorded_rank: int = 0
    has_group: bool = False

    def events(self, stored: bytes) -> bytes:
        if not declares_membership(stored):
            return stored
        changed = b""
        for fields, operands in events_of(stored):
            self.has_group |= fields[0] == GROUP
            if fields[0] == WORLD:
                self.recorded_rank = fields[5]
            if fields[0] in (WORLD, GROUP):
                fields[5:] = self.rank, self.size
            changed += b"".join(map(varint, fields)) + operands
        return changed

    def block(self, payload: bytes) -> bytes:
        cursor = Cursor(payload)
        if cursor.number() & 1:
            for _ in range(3 * [cursor.number() for _ in range(3)][2]):
                cursor.number()
        cursor.take(cursor.number())
        changed = payload[: cursor.at]
        while not cursor.done():
            tag = cursor.number()
            chunk = self.events(cursor.take(tag >> 1)) if tag & 1 else None
            changed += varint(tag) + varint(cursor.number()) if chunk is None else varint(len(chunk) << 1 | 1) + chunk
        return changed

    def tail(self, stored: bytes) -> bytes:
        cursor, records = Cursor(stored), []
        while not cursor.done():
            tag = cursor.number()
            record = cursor.take(tag >> 1) if tag & 1 else self.events(cursor.take(tag >> 1))
            records += varint(len(record) << 1 | tag & 1), record
        return b"".join(records)

    def trace(self, stored: bytes) -> bytes:
        magic, version, capacity, committed, next_block, reason = HEADER.unpack_from(stored)
        tail, blocks = stored[HEADER.size : HEADER.size + committed], Cursor(stored, HEADER.size + capacity)
        changed = b""
        while not blocks.done() and not self.has_group:  # The world and its group are declared near the start.
            payload = self.block(blocks.take(BLOCK_HEADER.unpack(blocks.take(BLOCK_HEADER.size))[0]))
            changed += BLOCK_HEADER.pack(len(payload), checksum(payload)) + payload
        tail = tail if self.has_group else self.tail(tail)
        header = HEADER.pack(magic, version, capacity, len(tail), next_block, reason)
        return header + tail.ljust(capacity, b"\0") + changed + stored[blocks.at :]


def recorded_rank(stored: bytes) -> int:
    member = Member(0, 1)
    member.trace(stored)
    return member.recorded_rank


def replicate(source: Path, target: Path, ranks: int) -> None:
    recorded = sorted((path.read_bytes() for path in source.rglob("*.gbt")), key=recorded_rank)
    (target / "run-1").mkdir(parents=True)
    for rank in range(ranks):
        copy = Member(rank, ranks).trace(recorded[min(rank, len(recorded) - 1)])
        (target / "run-1" / f"process-{rank + 1}.gbt").write_bytes(copy)


if __name__ == "__main__":
    replicate(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
