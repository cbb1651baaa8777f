"""File system: sort scanned documents into folders by what they say."""

from collections.abc import Iterator
from datetime import date
from itertools import product
from typing import Any

from forkgym_envs.appworld.starter.grading import Changes, Check
from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage
from forkgym_envs.appworld.starter.toolkit import log_in

KINDS = ("invoice", "quote", "warranty")
VENDORS = ("Brambleworks", "Copperline", "Driftwood", "Evergrid", "Foxglove")


def pose(stage: Stage) -> Problem:
    rng, home = stage.rng, stage.me.home
    years = [stage.now.year - back for back in (1, 2, 3)]
    kind, year = stage.vary(KINDS), stage.vary(years)
    target = f"documents/{kind}_{year}/"
    for folder in ("downloads/", "documents/", "documents/misc/"):
        add("file_system.Directory", user_id=stage.me.id, path=home + folder)
    # Each is (folder, kind, year).
    papers = [("downloads/", kind, year)] * rng.randint(4, 6)
    papers += [("downloads/", *pair) for pair in product(KINDS, years)]
    papers += [("downloads/", rng.choice(KINDS), rng.choice(years)) for _ in range(4)]
    papers += [("documents/misc/", kind, year)] * 2
    numbers = rng.sample(range(1000, 10_000), len(papers))
    sources, files = [], []
    for number, (folder, its_kind, its_year) in zip(numbers, stage.shuffled(papers), strict=True):
        name, vendor = f"scan_{number}.txt", rng.choice(VENDORS)
        mention = rng.choice([other for other in KINDS if other != its_kind])
        content = (
            f"Document: {its_kind}\nVendor: {vendor}\n"
            f"Issued: {date(its_year, rng.randint(1, 12), rng.randint(1, 28))}\n"
            f"Amount: ${stage.dollars(20, 900):.2f}\n"
            f"Remarks: see also our {mention} of {rng.choice(years)}.\n"
        )
        scanned = stage.days_ago(2, 100)
        add(
            "file_system.File",
            user_id=stage.me.id,
            path=home + folder + name,
            content=content,
            created_at=scanned,
            updated_at=scanned,
        )
        if (folder, its_kind, its_year) == ("downloads/", kind, year):
            sources.append([home + folder + name])
            files.append([f"{home}{target}{vendor.lower()}/{name}", content])
    return Problem(
        f"~/downloads/ in my file system holds scanned documents. Move each {kind} there that was "
        f"issued in {year} into ~/{target}<vendor>/, where <vendor> is the name of its vendor in "
        "lower case. Keep the file names.",
        given={"kind": kind, "year": year, "target": f"~/{target}"},
        expected={"sources": sources, "files": files},
    )


def solve(apis: Any, kind: str, year: int, target: str) -> None:
    files = log_in(apis, "file_system")
    for path in apis.file_system.show_directory(directory_path="~/downloads/", **files):
        content = apis.file_system.show_file(file_path=path, **files)["content"]
        fields = dict(line.split(": ", 1) for line in content.splitlines())
        if fields["Document"] == kind and fields["Issued"].startswith(str(year)):
            moved = f"{target}{fields['Vendor'].lower()}/{path.split('/')[-1]}"
            apis.file_system.move_file(source_file_path=path, destination_file_path=moved, **files)
    apis.supervisor.complete_task()


def judge(changes: Changes, expected: dict[str, Any]) -> Iterator[Check]:
    yield Check(
        "exactly the right documents are in their vendors' folders",
        changes.added("file_system.File", "path", "content"),
        expected["files"],
    )
    yield Check(
        "exactly those documents are gone from where they were",
        changes.removed("file_system.File", "path"),
        expected["sources"],
    )
    needless = [
        folder
        for (folder,) in changes.added("file_system.Directory", "path")
        if not any(path.startswith(folder) for path, _ in expected["files"])
    ]
    yield Check("no other folder is created", needless, [])


SCENARIO = Scenario(
    "paperwork",
    difficulty=2,
    pose=pose,
    solve=solve,
    judge=judge,
    may_change=(
        "+file_system.File",
        "-file_system.File",
        "+file_system.Directory",
        "file_system.Directory.updated_at",
    ),
)
