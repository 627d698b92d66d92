"""Turns recorded jobs into inputs for the fuzzer: each job's files end to end, without the unused part of their tails.

python tests/fuzz/seeds.py CORPUS_FOLDER FOLDER_WITH_TRACES...
"""

import hashlib
import struct
import sys
from pathlib import Path

HEADER_SIZE = 256


def compact(stored):
    capacity, committed = struct.unpack_from("<II", stored, 12)
    head = stored[:12] + struct.pack("<I", committed) + stored[16 : HEADER_SIZE + committed]
    return head + stored[HEADER_SIZE + capacity :]


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for job in {path.parent for folder in sys.argv[2:] for path in Path(folder).rglob("*.gbt")}:
        seed = b"".join(compact(path.read_bytes()) for path in sorted(job.glob("*.gbt")))
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
