import functools
import http.server
import json
import threading
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest
from tests.support import read_groups, run_gym, shared

from forkgym import GymError
from forkgym_envs.math import dataset_downloads

FILES = {
    "gsm8k": "gsm8k/test.jsonl",
    "math500": "math500/math500.jsonl",
    "aime24": "aime/aime24.jsonl",
    "aime25": "aime/aime25.jsonl",
}


@pytest.fixture
def mirror():
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=shared("data"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def sizes(folder):
    return {file.name: len(file.read_bytes().splitlines()) for file in folder.iterdir()}


@pytest.mark.slow
def test_a_prepared_file_becomes_a_split_and_takes_another_answer_format(tmp_path):
    env, out = {"GYM_CACHE_DIR": tmp_path}, tmp_path / "out.jsonl"
    done = run_gym("prepare", "math", "--from", shared("data", FILES["aime24"]), env=env)
    assert "aime24 is ready" in done.stderr, done.stderr
    options = ("--option", "answer_pattern=^A: (.*)", "--option", "answer_format=A: ANSWER")
    run = ("--split", "aime24", "--policy", "reference", "--group-size", 1, "--out", out)
    done = run_gym("rollout", "math", *run, *options, env=env)
    rollouts = [group["rollouts"][0] for group in read_groups(out)]
    assert [rollout["reward"] for rollout in rollouts] == [1] * 30, done.stderr
    assert "A: 025" in [rollout["messages"][1]["content"] for rollout in rollouts]


def test_presets_are_downloaded_by_name_or_all_at_once(mirror, tmp_path, monkeypatch):
    local = {
        name: replace(dataset_downloads.PRESETS[name], url=f"{mirror}/{f}")
        for name, f in FILES.items()
    }
    monkeypatch.setattr(dataset_downloads, "PRESETS", local)
    dataset_downloads.prepare("aime25", tmp_path)
    assert sizes(tmp_path) == {"aime25.jsonl": 30}
    dataset_downloads.prepare(None, tmp_path)
    assert sizes(tmp_path) == {f"{name}.jsonl": preset.size for name, preset in local.items()}


def test_another_copy_is_recognised_by_its_answers(tmp_path):
    rows = map(json.loads, shared("data", FILES["aime24"]).read_bytes().splitlines())
    table = [{"Problem": row["problem"], "Answer": int(row["answer"])} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table[::-1]), tmp_path / "copy")
    dataset_downloads.prepare(str(tmp_path / "copy"), tmp_path / "cache")
    assert sizes(tmp_path / "cache") == {"aime24.jsonl": 30}


def test_a_wrong_or_incomplete_source_changes_nothing(mirror, tmp_path):
    cache, whole = tmp_path / "cache", shared("data", FILES["aime25"]).read_bytes()
    dataset_downloads.prepare(f"aime25={mirror}/{FILES['aime25']}", cache)
    before = (cache / "aime25.jsonl").read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-40])
    (tmp_path / "short").write_bytes(b"\n".join(whole.splitlines()[:29]))
    for source, words in {
        f"aime25={mirror}/nothing": "answered 404",
        f"aime25={mirror}/{FILES['aime24']}": "its answers differ",
        f"aime25={tmp_path / 'short'}": "29 of 30 rows",
        str(tmp_path / "short"): "--data FILE",
        str(tmp_path / "cut"): "row 30",
        "aime26": "one of gsm8k",
    }.items():
        with pytest.raises(GymError, match=words):
            dataset_downloads.prepare(source, cache)
    assert [file.read_bytes() for file in cache.iterdir()] == [before]
