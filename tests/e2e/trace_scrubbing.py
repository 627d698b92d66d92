"""Takes the recording machine out of a trace. docs/trace-format.md has the layout."""

import io
import struct

HEADER = struct.Struct("<8sIIII224s8x")  # Without the tail's checksum, which is optional.
BLOCK = struct.Struct("<II")
STRING, PROPERTY = 0, 4
DROPPED = {b"process", b"pid", b"host"}


def read_number(stream):
    number, shift = 0, 0
    while (byte := stream.read(1)[0]) & 0x80:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
    return number | byte << shift


def number_bytes(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + number_bytes(number >> 7)


def sized(content):
    return number_bytes(len(content)) + content


def checksum(content):
    value = 2166136261
    for byte in content:
        value = (value ^ byte) * 16777619 & 0xFFFFFFFF
    return value


def definition(record, replacements):
    """Empty if it is to be left out."""
    if record[0] not in (STRING, PROPERTY):
        return record
    stream = io.BytesIO(record[1:])
    key = stream.read(read_number(stream)) if record[0] == PROPERTY else None
    text = stream.read()
    for old, new in replacements:
        text = text.replace(old, new)
    return b"" if key in DROPPED else record[:1] + (b"" if key is None else sized(key)) + text


def block(payload, replacements):
    stream = io.BytesIO(payload)
    if read_number(stream) & 1:
        *_, tallies = (read_number(stream) for _ in range(3))
        for _ in range(3 * tallies):
            read_number(stream)
    start, size = payload[: stream.tell()], read_number(stream)
    end, kept = stream.tell() + size, b""
    while stream.tell() < end:
        if record := definition(stream.read(read_number(stream)), replacements):
            kept += sized(record)
    payload = start + sized(kept) + stream.read()
    return BLOCK.pack(len(payload), checksum(payload)) + payload


def tail(stored, replacements):
    stream, kept = io.BytesIO(stored), []
    while stream.tell() < len(stored):
        tag = read_number(stream)
        record = stream.read(tag >> 1)
        if record := definition(record, replacements) if tag & 1 else record:
            kept += number_bytes(len(record) << 1 | tag & 1), record
    return b"".join(kept)


def scrubbed(stored, replacements):
    """`replacements` are pairs of bytes. The tail's unused room goes too."""
    magic, version, capacity, committed, next_block, reason = HEADER.unpack_from(stored)
    records = tail(stored[HEADER.size : HEADER.size + committed], replacements)
    stream, blocks = io.BytesIO(stored[HEADER.size + capacity :]), b""
    while header := stream.read(BLOCK.size):
        blocks += block(stream.read(BLOCK.unpack(header)[0]), replacements)
    return HEADER.pack(magic, version, len(records), len(records), next_block, reason) + records + blocks
