"""`gym prepare` for an environment that builds something for each task."""

from tests.runtimes.oci.image_files import write_files
from tests.support import run_gym

ENVIRONMENT = """
    from pathlib import Path

    from forkgym import Environment, GymError

    class Builds(Environment):
        def prepare_task(self, task):
            if task.data["prompt"] == "bad":
                raise GymError("It cannot be built.")
            Path(task.id).touch()

        def reset(self, task, seed): ...
        def step(self, action): ...
        def reward(self): ...
"""


def test_every_split_is_prepared_and_a_failure_does_not_stop_the_rest(tmp_path):
    rows = {"a.csv": "id,prompt\none,bad\ntwo,good\n", "b.csv": "id,prompt\nthree,fine\n"}
    write_files(tmp_path, {"builds.py": ENVIRONMENT, **rows})
    data = ("--data", "train=a.csv", "--data", "test=b.csv")
    done = run_gym("prepare", "builds.py", *data, "--jobs", 1, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "2 of 3 tasks are ready.\n"), done.stderr
    assert "one: It cannot be built." in done.stderr
    assert "could not be prepared: one." in done.stderr
    assert [(tmp_path / name).exists() for name in ("one", "two", "three")] == [False, True, True]
