"""Checks the user's clone of tau2-bench, and names the version of its tasks."""

from __future__ import annotations

import hashlib
import tomllib
from pathlib import Path

from forkgym import GymError

COMMIT, SERIES = "a2c0247", "1.0."
REPOSITORY = "https://github.com/sierra-research/tau2-bench"
DATA_FILES = {
    "retail": ("db.json", "policy.md"),
    "airline": ("db.json", "policy.md"),
    "telecom": ("db.toml", "user_db.toml", "main_policy.md", "tech_support_manual.md"),
}
TASK_FILES = ("tasks.json", "split_tasks.json")


class Checkout:
    """Stands for a clone that has been installed as its own README says."""

    def __init__(self, folder: Path | None, python: Path | None, domains: list[str]) -> None:
        if folder is None:
            raise GymError(
                f"It needs tau2-bench. Install commit {COMMIT} of {REPOSITORY} as its README "
                "says, and pass --option checkout=FOLDER. The package called tau2 on PyPI is "
                "something else."
            )
        self.folder = folder.expanduser().absolute()
        self.version = self._read_version()
        self.python = (python or self.folder / ".venv/bin/python").expanduser().absolute()
        if not self.python.is_file():
            raise GymError(
                f"There is no Python at {self.python}. Install tau2-bench in {self.folder} as its "
                "README says, or name a Python that has its packages with --option python=FILE."
            )
        for domain in domains:
            if missing := [file for file in self._files(domain) if not file.is_file()]:
                raise GymError(
                    f"The clone lacks {missing[0]}. Restore it, or leave {domain} out of the "
                    "option domains."
                )

    def task_version(self, domain: str) -> str:
        """Return the release, with a hash of the domain's tasks, data and policy."""
        digest = hashlib.sha256()
        for file in self._files(domain):
            digest.update(file.read_bytes())
        return f"tau2-bench {self.version}, data {digest.hexdigest()[:8]}"

    def _files(self, domain: str) -> list[Path]:
        folder = self.folder / "data/tau2/domains" / domain
        return [folder / name for name in (*TASK_FILES, *DATA_FILES[domain])]

    def _read_version(self) -> str:
        try:
            project = tomllib.loads((self.folder / "pyproject.toml").read_text())["project"]
            version = str(project["version"])
        except (OSError, ValueError, LookupError, TypeError):
            version = ""
        if not (version and (self.folder / "src/tau2/evaluator").is_dir()):
            raise GymError(f"The option checkout names {self.folder}, no clone of {REPOSITORY}.")
        if not version.startswith(SERIES):
            raise GymError(
                f"{self.folder} holds tau2-bench {version}, and the rewards are known to be right "
                f"only for {SERIES}x. Check out its commit {COMMIT}."
            )
        return version
