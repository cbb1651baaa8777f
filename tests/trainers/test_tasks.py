import subprocess
import sys

import pyarrow.parquet
import pytest
from tests.trainers import sides


def test_a_row_names_its_task_and_holds_the_first_observation(gym, tmp_path):
    out = tmp_path / "new" / "game.parquet"
    done = sides.export(gym.url, "game", "--limit", 2, "--repeats", 2, "--out", out)
    assert done.stdout == f"Wrote 4 rows to {out}.\n", done.stderr
    rows = pyarrow.parquet.read_table(out).to_pylist()
    assert [row["extra_info"] for row in rows] == [
        {"index": n} | sides.task(f"train-{n % 2}", n // 2, "game") for n in range(4)
    ]
    assert rows[0]["prompt"][0]["content"].startswith("Open a lock")
    assert sides.live_episodes(gym) == 0


@pytest.mark.parametrize(
    ("name", "split", "message"),
    [("a.parquet", "dev", "has no split 'dev'"), ("a.jsonl", "test", "with .parquet")],
)
def test_a_refused_export_keeps_the_file_that_is_there(gym, tmp_path, name, split, message):
    (out := tmp_path / name).write_text("earlier")
    done = sides.export(gym.url, "game", "--split", split, "--out", out)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "earlier"


def test_a_task_that_cannot_be_reset_is_not_exported_as_an_empty_prompt(probes, tmp_path):
    done = sides.export(probes.url, "plain", "--out", tmp_path / "a.parquet")
    assert "Cannot export the task 'broken': ValueError: no such world" in done.stderr
    assert not list(tmp_path.iterdir())


def test_importing_an_adapter_imports_no_trainer():
    code = "import sys; from forkgym.trainers import areal, slime, trl, verl; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "numpy", "datasets", "aiohttp"} & set(loaded)
