"""False zeros and false ones of the math and code graders, beside plain math-verify.

python -m benchmarks.graders [SET...] [--results FOLDER] [--rows N]

The datasets are not in the repository. docs/reference/graders.md says where to get the files that
the folder of `--data` must hold. The comparison with math-verify takes most of the time, because it
is slow on long formulas, and `--no-peer` leaves it out.

Each file is loaded as published, with `--skip-bad-rows` and no other flag. A row has *one final
answer* unless its gold answer is blank, has more than three words outside its mathematics, or
answers several parts.

Every row gets the environment's `solution` and `wrong_solutions`, and replies that are made without
forkgym's graders:

- An open answer is right in a box, also with other spacing, fractions and powers of ten. So are the
  worked solutions of Minerva and OlympiadBench, and SVAMP's equation with its value. It is wrong
  with one number, sign or variable changed, unless a remark or a free constant could absorb that.
- In multiple choice, the letter is right alone and with its text, and every other letter is wrong.
- A reference program and LeetCode's published response are right. The reference with one operator
  or constant changed is wrong if the row's tests reject it in plain Python.
- NeMo Gym's code has no reference. A program that looks up the stored outputs is right, and that
  program with one number changed is wrong.

Every code reply is played as an episode in the sandbox, and so is every reply to one math row in
25. The other math replies go to the same grader without a sandbox, and any that is graded wrongly
is played again as an episode.

math-verify runs with the settings that its README advises for rewards and 20 seconds for each
reply. To help it, the benchmark strips dollar signs from gold answers, turns option indices into
letters, and takes letters out of their boxes.
"""

from __future__ import annotations

import argparse
import asyncio
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.graders.datasets import DATASETS
from benchmarks.graders.measuring import measure
from benchmarks.graders.results import (
    Reply,
    Results,
    failed,
    false_one,
    false_zero,
    graded_differently,
)

PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "published"
COLUMNS = (
    *("Set", "Rows", "With one final answer", "Of those, loaded", "Loaded in all"),
    *("Right replies", "Wrong replies", "False zeros", "False ones"),
    *("math-verify: false zeros", "math-verify: false ones"),
)
FAULTS: dict[str, Callable[[Reply], bool]] = {
    "failure": failed,
    "false zero": false_zero,
    "false one": false_one,
    "graded differently outside the sandbox": graded_differently,
}


def share(part: int, whole: int, digits: int = 2) -> str:
    return f"{part:,} ({part / whole:.{digits}%})" if part else "0"


def table_row(results: Results) -> list[str]:
    loaded, one_answer = len(results.loaded), len(results.with_one_answer)
    right = sum(reply.right for reply in results.replies)

    def rate(fault: Callable[[Reply], bool], tried: int) -> str:
        return share(len(results.rows_with(fault)), loaded) if tried else "-"

    wrong = len(results.replies) - right
    by_peer = all(reply.peer is not None for reply in results.replies)
    return [
        results.name,
        *(f"{len(results.rows):,}", f"{one_answer:,}"),
        share(one_answer - len(results.refused), one_answer, 1),
        *(f"{loaded:,}", f"{right:,}", f"{wrong:,}"),
        *(rate(false_zero, right), rate(false_one, wrong)),
        rate(lambda reply: reply.right and reply.peer is False, by_peer),
        rate(lambda reply: not reply.right and reply.peer is True, by_peer),
    ]


def remaining_faults(results: Results) -> Iterator[str]:
    for row in results.rows:
        where = f"- {results.name}, {row.place}:"
        if row.refusal and row.one_answer:
            yield f"{where} not loaded: {' '.join(row.refusal.split()):.200}"
        if row.doubt:
            yield f"{where} listed by gym check: {row.doubt}"
        for reply in row.replies:
            if kind := next((name for name, fault in FAULTS.items() if fault(reply)), None):
                gold = f" for {row.golds[0]!r:.120}" if row.golds else ""
                text = reply.failure or reply.text
                yield f"{where} {kind}, {reply.source}{gold}: {text[-120:]!r}"


def print_report(measured: list[Results]) -> None:
    for cells in (COLUMNS, ["---"] * len(COLUMNS), *map(table_row, measured)):
        print(f"| {' | '.join(cells)} |")
    replies = [reply for results in measured for reply in results.replies]
    both = [reply for reply in replies if None not in (reply.direct, reply.episode)]
    print(
        f"\n{sum(reply.episode is not None for reply in replies):,} of {len(replies):,} replies "
        f"were played as episodes, and {sum(map(failed, replies))} failed. {len(both):,} were also "
        f"graded directly, {sum(map(graded_differently, both))} of them differently.\n"
    )
    for results in measured:
        for line in remaining_faults(results):
            print(line)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sets", nargs="*", metavar="SET", help=f"Of {', '.join(DATASETS)}. Default: all.")
    add("--data", type=Path, default=PUBLISHED, help="The datasets' folder. Default: %(default)s.")
    add("--results", type=Path, help="Keep each set's grades here, and show all that it holds.")
    add("--rows", type=int, help="Only this many rows of each set, spread over its file.")
    add("--episodes-every", type=int, default=25, metavar="N", help="1 plays every math row.")
    add("--no-peer", action="store_true", help="Leave math-verify out.")
    add("--show", action="store_true", help="Measure nothing, and show what --results holds.")
    given = parser.parse_args()
    if unknown := set(given.sets) - set(DATASETS):
        parser.error(f"There is no set {min(unknown)}. Choose from: {', '.join(DATASETS)}.")
    files = [DATASETS[name].file for name in given.sets or DATASETS]
    missing = [file for file in files if not (given.data / file).is_file()]
    if missing and not given.show:
        sys.exit(
            f"{given.data} lacks {', '.join(missing)}. docs/reference/graders.md says where to get "
            "each file. Put them in that folder, or name another with --data."
        )
    return given


def add_peer(results: Results, folder: Path) -> None:
    from benchmarks.graders import peer

    try:
        peer.add_grades(results, bool(DATASETS[results.name].options))
    finally:  # After a Ctrl-C, the next run goes on from here.
        results.write(folder)


def main() -> None:
    given = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.results or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in () if given.show else given.sets or DATASETS:
            print(f"Measuring {name}.", file=sys.stderr)
            work = measure(DATASETS[name], given.data, given.rows, given.episodes_every)
            results = asyncio.run(work)
            if (folder / f"{name}.json").exists():
                results.copy_peer_grades(Results.read(folder, name))
            results.write(folder)
            if not given.no_peer:
                add_peer(results, folder)
        print_report([Results.read(folder, n) for n in DATASETS if (folder / f"{n}.json").exists()])


if __name__ == "__main__":
    main()
