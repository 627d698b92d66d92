"""What two runs of one program have in common, unless the recorder or the program has changed."""

import json
import re

from harness import gradblame

# For each kind of event, the field of which only "zero or not" counts.
BY_CHANCE = {
    "WeightValues": "other",  # A digest and an exponent: not every program sets a seed.
    "GradientValues": "subject",
    "Op": "value",  # Numbers of stacks and strings, which shift with each frame that the recorder gains or loses.
    "Function": "value",
    "Parameter": "value",
    "Buffer": "value",
    "StaleRead": "subject",
    "Surge": "subject",
}
WITH_MESSAGES = ("Failure", "BackwardEnd")  # They name ports, pids and times.
ADDRESS = re.compile(r"0x[0-9a-f]{6,}|(?<=\]:)\d+|(?<=127\.0\.0\.1:)\d+|(?<=pid )\d+")
OF_THE_MOMENT = ("started_at", "commit", "host", "curves")
OWN_FILES = ("gradblame/", "/opt/gradblame/", "/opt/checkout/")  # Their frames move with each change to them.


def without_chance(line):
    """A line of `gradblame dump`, less its ordinal."""
    head, _, fields = line.partition(" ")[2].rpartition(" flags=")
    kind = head.partition(" ")[0]
    if kind in WITH_MESSAGES:
        head = re.sub(r"0x[0-9a-f]+|\d+", "", head)
    if kind in BY_CHANCE:
        fields = re.sub(rf"(?<= {BY_CHANCE[kind]}=)[1-9]\d*", "some", fields)
    return f"{head} flags={fields}"


def lasting_fields(fields):
    kept = {key: value for key, value in fields.items() if key not in OF_THE_MOMENT}
    if "stack" in kept:
        kept["stack"] = [frame for frame in kept["stack"] if not frame["file"].startswith(OWN_FILES)]
    return kept


def essence(folder):
    """Each process's events, and the report, which also shows the stacks, source and properties that matter."""
    dumps = [gradblame("dump", path, folder=folder).stdout for path in folder.glob("gradblame-out/*/*.gbt")]
    events = sorted(list(map(without_chance, dump.splitlines())) for dump in dumps)  # Files are numbered as they come.
    report = ADDRESS.sub("", gradblame("report", "--format", "json", folder=folder).stdout)
    return events, json.loads(report or "{}", object_hook=lasting_fields)
