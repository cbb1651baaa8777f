"""Reads a row of SWE-bench, or of a dataset that follows it, such as SWE-Gym or SWE-rebench."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forkgym import GymError
from forkgym_envs.terminal.shell_actions import command_to_write
from forkgym_envs.terminal.swe.verifier import SweVerifier, files_in_patch, script_for_row
from forkgym_envs.terminal.task_spec import ContainerSpec, TaskSpec

OFFICIAL_IMAGE = "swebench/sweb.eval.x86_64.{owner}_1776_{name}:latest"
SCRUB_HISTORY = Path(__file__).with_name("remove_later_commits.sh").read_text()
TEXTS = {
    "instance_id": ("instance_id",),
    "repo": ("repo",),
    "version": ("version",),
    "base_commit": ("base_commit",),
    "problem_statement": ("prompt", "problem_statement"),
    "patch": ("patch",),
    "test_patch": ("test_patch",),
    "image": ("image", "docker_image", "image_name"),
    "repo_path": ("repo_path",),
    "eval_script": ("eval_script",),
    "test_cmd": ("test_cmd",),
}
SOLUTION = "/tmp/solution.diff"
REQUIRED = ("problem_statement", "base_commit", "fail_to_pass")
PYTHON_LOG_PARSER = re.compile(
    r"(parse_log_)?(pytest\w*|django|sympy|seaborn|matplotlib|astroid|flask|marshmallow|pvlib"
    r"|pyvista|sqlfluff|xarray|pydicom|requests|pylint|astropy|scikit|sphinx)"
)
INSTRUCTION = (
    "The git repository in {folder} has the issue below. Fix it by editing the source code. Hidden "
    "tests will check the fix, and your changes to tests are not graded.\n\n{issue}"
)


def essential_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a task needs of `row`, under fixed names. Raise for a row that we cannot use."""
    cells = {name.strip().lower(): value for name, value in row.items() if not _is_blank(value)}
    _refuse_other_formats(cells)
    columns: dict[str, Any] = {
        name: next((str(cells[each]) for each in spellings if each in cells), "")
        for name, spellings in TEXTS.items()
    }
    for name in ("fail_to_pass", "pass_to_pass"):
        columns[name] = _list_of_texts(cells.get(name, []), name.upper())
    columns["test_cmds"] = _list_of_texts(cells.get("test_cmds", []), "test_cmds")
    if isinstance(config := _parsed(cells.get("install_config")), dict):  # SWE-rebench has it.
        command = config.get("test_cmd") or ""
        columns["test_cmd"] = columns["test_cmd"] or (command if isinstance(command, str) else "")
    if missing := [name for name in REQUIRED if not columns[name]]:
        names = ", ".join(missing).replace("fail_to_pass", "FAIL_TO_PASS")
        raise GymError(
            f"The row has no {names}. terminal reads rows in SWE-bench's format, and folders of "
            "Harbor tasks."
        )
    if not columns["image"] and not columns["instance_id"]:
        raise GymError("The row has no `image`, and no `instance_id` from which to name one.")
    if not re.fullmatch(r"\w[\w./-]*", (commit := columns["base_commit"].strip())):
        raise GymError(f"base_commit must be a commit's hash or a tag, not {commit!r:.80}.")
    for name in ("patch", "test_patch"):
        if columns[name].strip() and not files_in_patch(columns[name]):
            raise GymError(f"{name} is not a diff in git's format: {columns[name]!r:.80}.")
    return columns | {"base_commit": commit}


def read_row(columns: Mapping[str, Any], image_template: str = OFFICIAL_IMAGE) -> TaskSpec:
    """Return the task for the result of `essential_columns`."""
    folder = columns["repo_path"].rstrip("/") or "/testbed"
    image = columns["image"].strip() or image_name(image_template, columns)
    patch = columns["patch"]
    return TaskSpec(
        instruction=INSTRUCTION.format(folder=folder, issue=columns["problem_statement"].strip()),
        container=ContainerSpec(
            image=Path(image).expanduser() if image.startswith(("/", ".", "~")) else image,
            setup=f"set -- {shlex.join([folder, columns['base_commit']])}\n{SCRUB_HISTORY}",
            workdir=folder,
            preferred_programs="/opt/miniconda3/envs/testbed/bin",
            limits={"memory_mb": 8192},
        ),
        verifier=SweVerifier(
            repository=folder,
            script=script_for_row(columns),
            test_patch=columns["test_patch"],
            solution_files=frozenset(files_in_patch(patch)),
            fail_to_pass=columns["fail_to_pass"],
            pass_to_pass=columns["pass_to_pass"],
        ),
        solution=functools.partial(_solving_command, folder, patch) if patch.strip() else None,
    )


def image_name(template: str, columns: Mapping[str, Any]) -> str:
    """Fill in the option `swe_image`. `owner` and `name` are the halves of the instance's id."""
    owner, _, name = columns["instance_id"].lower().partition("__")
    fields = {key: columns[key] for key in ("instance_id", "repo", "version")}
    try:
        return template.format(owner=owner, name=name, **fields)
    except (KeyError, IndexError, ValueError, AttributeError):
        raise GymError(
            "The option swe_image may hold only {owner}, {name}, {instance_id}, {repo} and "
            f"{{version}} in braces, and it is {template!r}."
        ) from None


def _refuse_other_formats(cells: Mapping[str, Any]) -> None:
    parser, kind = str(cells.get("log_parser", "pytest")), cells.get("eval_type", "pass_and_fail")
    for is_other, what in (
        ("expected_output_json" in cells, "R2E-Gym's expected_output_json"),
        ("swesmith" in str(cells.get("image_name")), "SWE-smith's patch, which adds the bug"),
        (not PYTHON_LOG_PARSER.fullmatch(parser), f"the log_parser {parser!r:.80}"),
        (kind != "pass_and_fail", f"the eval_type {kind!r:.80}"),
        ("before_repo_set_cmd" in cells, "SWE-bench Pro's before_repo_set_cmd"),
    ):
        if is_other:
            raise GymError(
                f"The row has {what}, which forkgym does not support. Convert the dataset to "
                "Harbor tasks."
            )


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _parsed(value: Any) -> Any:
    """Datasets hold a list as itself, as JSON, or as the text of a Python list."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                if parse is json.loads or not re.search(r"""['"]\s+['"]""", value):
                    return parse(value.strip())  # Python would join the items of a NumPy array.
    return value


def _list_of_texts(value: Any, column: str) -> list[str]:
    listed = _parsed(value)
    if not isinstance(listed, list | tuple) or not all(isinstance(each, str) for each in listed):
        raise GymError(f"{column} must be a list of texts, or its JSON, and it is {value!r:.80}.")
    return list(listed)


def _solving_command(folder: str, patch: str) -> str:
    write = command_to_write(SOLUTION, (patch.rstrip("\n") + "\n").encode())
    return (
        f"{write}\ncd {shlex.quote(folder)}\n"
        f"git apply {SOLUTION} 2> /dev/null || patch --batch --fuzz=5 -p1 -i {SOLUTION}"
    )
