"""Time and memory to load a dataset, against its size: python -m benchmarks.data [ROWS...]

Each file is loaded in a new process. The rows are alike, so Parquet compresses them unusually well.
"""

import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet

from forkgym import Environment
from forkgym.data.file_and_row_types import File
from forkgym.data.task_loading import read_tasks

STORY = (
    "A shop sells {} pens on Monday and {} on Tuesday. On Wednesday it sells as many as on both "
    "days together, less the seven that were returned. How many pens does it sell in all?"
)


FILES = {"jsonl": "rows.jsonl", "csv": "rows.csv", "parquet": "rows.parquet"}
FILES["jsonl, four options"] = "options.jsonl"


class Assembling(Environment):
    assemble_prompts = True


def rows(count: int) -> Iterator[dict[str, str]]:
    for n in range(count):
        yield {"question": STORY.format(n, n % 97), "answer": str(2 * (n + n % 97) - 7)}


def with_options(count: int) -> Iterator[dict[str, object]]:
    for n, row in enumerate(rows(count)):
        options = [f"{int(row['answer']) + at - n % 4} pens" for at in range(4)]
        yield {"question": row["question"], "choices": options, "answer": n % 4}


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows(count))
        else:
            made = with_options if path.stem == "options" else rows
            file.writelines(json.dumps(row) + "\n" for row in made(count))


def load(path: Path) -> None:
    before, began = psutil.Process().memory_info().rss, time.process_time()
    tasks = read_tasks([File(str(path))], Assembling)
    seconds = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    figures = f"{path.stat().st_size / 1e6:.0f} | {seconds:.1f} | {peak / 1e6:.0f}"
    kind = next(kind for kind, name in FILES.items() if name == path.name)
    print(f"| {kind} | {len(tasks):,} | {figures} |")


def main(arguments: list[str]) -> None:
    match arguments:
        case ["write", path, count]:
            write(Path(path), int(count))
        case ["load", path]:
            load(Path(path))
        case counts:
            print("| Format | Rows | File, MB | CPU, s | Peak memory added, MB |", flush=True)
            print("|---|---|---|---|---|", flush=True)
            for name in FILES.values():
                for count in counts or ("100000", "1000000"):
                    with tempfile.TemporaryDirectory() as folder:
                        path = f"{folder}/{name}"
                        # Each in its own process, so that the peak is the load's.
                        for job in (["write", path, count], ["load", path]):
                            subprocess.run(
                                [sys.executable, "-m", "benchmarks.data", *job], check=True
                            )


if __name__ == "__main__":
    main(sys.argv[1:])
