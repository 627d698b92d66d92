"""What two runs of one program have in common, unless the recorder or the program has changed."""

import json
import re

from harness import gradblame

ADDRESS = re.compile(r"0x[0-9a-f]{6,}|(?<=\]:)\d+|(?<=127\.0\.0\.1:)\d+|(?<=pid )\d+")
OF_THE_MOMENT = ("started_at", "commit", "host")


def without_chance(event):
    """A line of `gradblame dump`, less its ordinal."""
    event = event.partition(" ")[2]
    if event.startswith(("Failure ", "BackwardEnd ")):  # Messages name ports, pids and times.
        message, flags, rest = event.rpartition(" flags=")
        return re.sub(r"0x[0-9a-f]+|\d+", "", message) + flags + rest
    if event.startswith("WeightValues "):  # Not every program sets a seed.
        return re.sub(r"other=[1-9]\d*", "other=digest", event)
    if event.startswith("GradientValues "):
        return re.sub(r"subject=[1-9]\d*", "subject=exponent", event)
    return event


def lasting_fields(fields):
    kept = {key: value for key, value in fields.items() if key not in OF_THE_MOMENT}
    if "stack" in kept:  # The recorder's and the tests' own frames move with each change to their files.
        kept["stack"] = [frame for frame in kept["stack"] if not frame["file"].startswith("/opt/")]
    return kept


def essence(folder):
    """Each process's events, and the report, which also shows the stacks, source and properties that matter."""
    dumps = [gradblame("dump", path, folder=folder).stdout for path in folder.glob("gradblame-out/*/*.gbt")]
    events = sorted(list(map(without_chance, dump.splitlines())) for dump in dumps)  # Files are numbered as they come.
    report = ADDRESS.sub("", gradblame("report", "--format", "json", folder=folder).stdout)
    return events, json.loads(report or "{}", object_hook=lasting_fields)
