"""Learn airfoil noise from few labels: `python examples/airfoil.py [FILE]`.

FILE is UCI's Airfoil Self-Noise table (Brooks, Pope and Marcolini, 1989; doi:10.24432/C5VW2C),
with or without a header. Without FILE, a synthetic function is learned.
"""

import argparse
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from kendo_tune import ActiveLearner

COLUMNS = ["frequency", "angle", "chord", "velocity", "thickness", "level"]
# If a header matches every pattern, the columns may be in any order.
HEADER_PATTERNS = ["freq", "angle", "chord", "veloc", "thick", "level|spl"]


def match_header(cells):
    """Return the index of each column, or None unless each pattern matches exactly one cell."""
    indices = []
    for pattern in HEADER_PATTERNS:
        matches = [i for i, cell in enumerate(cells) if re.search(pattern, cell, re.IGNORECASE)]
        if len(matches) != 1:
            return None
        indices += matches
    return indices


def read_table(path):
    """Return the file's six numeric columns, or raise a ValueError that names the bad line."""
    rows, column_indices = [], None
    for line_number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        separator = next((mark for mark in ";\t|," if mark in line), None)
        cells = [cell.strip(' "') for cell in line.rstrip(f"{separator or ''} ").split(separator)]
        if not rows and np.isnan(pd.to_numeric(cells, "coerce")).all():  # a title or the header
            column_indices = match_header(cells) or column_indices
            continue
        if not any(cells):
            continue
        if column_indices:
            cells = [cells[i] for i in column_indices if i < len(cells)]
        # Remaining commas are decimal separators, except in the frequency, which is an integer.
        values = pd.to_numeric(cells[:1] + [c.replace(",", ".") for c in cells[1:]], "coerce")
        if len(values) != len(COLUMNS) or not np.isfinite(values).all():
            raise ValueError(
                f"line {line_number} is {line!r}, but needs a number for each of {COLUMNS}"
            )
        if values[0] < 100 or not 80 < values[-1] < 160:
            raise ValueError(
                f"line {line_number} must begin with Hz and end with dB; it is {line!r}"
            )
        rows.append(values)
    if len(rows) < 30:
        raise ValueError(f"the file has {len(rows)} rows; at least 30 are required")
    return pd.DataFrame(rows, columns=COLUMNS, dtype=float)


def make_synthetic_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((1500, 5)), columns=COLUMNS[:5])
    peak = table["frequency"] - 0.6 + 0.4 * table["thickness"]
    level = 130 - 40 * peak**2 + 6 * table["velocity"] - 4 * table["chord"] * table["angle"]
    return table.assign(level=level + 0.5 * rng.standard_normal(len(table)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--labels", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        table = make_synthetic_table() if args.file is None else read_table(args.file)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {args.file}: {error}.")

    test_set = table.sample(frac=1 / 3, random_state=0)
    pool = table.drop(index=test_set.index, columns="level").drop_duplicates()
    learner = ActiveLearner(pool=pool, seed=args.seed)
    print(f"{len(table)} rows\nlabels  estimated RMSE  held-out RMSE  within 95% intervals")
    for _ in range(0, min(args.labels, len(pool)), 20):
        rows = learner.ask(20)
        learner.tell(rows, table.loc[rows.index, "level"])  # the expensive measurement
        mean, std = learner.predict(test_set)
        errors, accuracy = test_set["level"] - mean, learner.accuracy()
        rmse, coverage = np.sqrt(np.mean(errors**2)), np.mean(abs(errors) < 1.96 * std)
        print(f"{accuracy.labels:6}  {accuracy.rmse:11.2f} dB  {rmse:10.2f} dB  {coverage:20.0%}")


if __name__ == "__main__":
    main()
