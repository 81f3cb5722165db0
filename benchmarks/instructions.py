"""What each stage of the `instructions` recipe adds, on the recipe's own validation prompts.

Usage: python benchmarks/instructions.py EVALUATION_FOLDER...

The folders are those of `dsrlhf eval` on data/validation.parquet. It prints a row for each of their models.
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet as pq

sys.path.append(str(Path(__file__).resolve().parents[1] / "data/instructions"))

from checks import followed, hedges
from quality import independent


def measures(rows: list[dict[str, Any]]) -> dict[str, float]:
    verdicts = [followed(row["response"], row["constraints"]) for row in rows]
    return {
        "Prompts followed": fmean(map(all, verdicts)),
        "Constraints followed": fmean(verdict for own in verdicts for verdict in own),
        "Independent reward": fmean(independent([row["task"] for row in rows], [row["response"] for row in rows])),
        "Cut at the limit": fmean(row["finish_reason"] == "length" for row in rows),
        "A format that was not asked for": fmean(hedges(row["response"], row["constraints"]) for row in rows),
    }


if __name__ == "__main__":
    by_model = defaultdict(list)
    for folder in sys.argv[1:]:
        for response in pq.read_table(Path(folder) / "responses.parquet").to_pylist():
            by_model[folder, response["model"]].append(response)
    for (_, model), own_rows in by_model.items():
        print(model, *(f"{name}: {value:.0%}" for name, value in measures(own_rows).items()), sep=" | ", flush=True)
