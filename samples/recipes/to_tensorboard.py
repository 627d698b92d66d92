"""Writes steps.csv, from `gradblame report -o steps.csv`, to the folder `runs`."""

import csv

from torch.utils.tensorboard import SummaryWriter

with open("steps.csv", newline="") as table, SummaryWriter("runs") as writer:
    for row in csv.DictReader(table):
        for column in ("loss", "gradient_norm", "clipped_gradient_norm", "learning_rate"):
            if row[column]:
                writer.add_scalar(f"{column}/{row['optimizer']}", float(row[column]), int(row["step"]))
