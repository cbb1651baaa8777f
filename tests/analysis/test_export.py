"""`gym export`, read back by the libraries that trainers read with."""

import hashlib
import json
import os
import signal
import subprocess
import tracemalloc
from pathlib import Path

import pytest
from tests.analysis.groups import FAILURE, group, rollout, save
from tests.support import COUNTER, GYM, clean_environment, eventually, read_groups

from forkgym.analysis.export import parquet

OUTS = {"jsonl": "o.jsonl", "parquet": "o.parquet", "webdataset": "o", "sft": "o.jsonl"}


def read(path):
    if Path(path).is_dir():
        import wids

        shards = wids.ShardListDataset(str(Path(path, "index.json").absolute()), cache_dir="wids")
        return [shards[index][".json"] for index in range(len(shards))]
    import datasets

    reader = getattr(datasets.Dataset, "from_parquet" if "parquet" in path else "from_json")
    return list(reader(path, cache_dir="datasets"))


def present(value):
    """A table has a null where a row had no such key."""
    if isinstance(value, dict):
        return {key: present(item) for key, item in value.items() if item is not None}
    return [present(item) for item in value] if isinstance(value, list) else value


def rows_of(groups):
    return [
        {key: value for key, value in each.items() if key not in ("type", "rollouts")} | member
        for each in groups
        for member in each["rollouts"]
    ]


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def calling(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "content": "null"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "7", "tool_call_id": "c"},
        {"role": "assistant", "content": "é 7"},
        {"role": "user", "content": "Right: it was 7."},
    ]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "webdataset"])
def test_a_real_run_comes_back_token_for_token(gym, sample, form):
    groups = sample(COUNTER, lambda _, s: str(1 + s.seed % 4), group_size=3, routed_experts=True)
    gym("export", groups[0]["run_id"], "--format", form, "--out", OUTS[form])
    expected, found = rows_of(groups), read(OUTS[form])
    assert any(row["advantage"] for row in expected)
    assert all(row["sequences"][0]["routed_experts"]["data"] for row in expected)
    if form == "jsonl":  # The loader of `datasets` rounds to ten places.
        assert read_groups(OUTS[form]) == expected
        for row in (*expected, *found):
            row["advantage"] = round(row["advantage"], 8)
            for timed in (row, *row["turns"]):
                del timed["timings"]
    assert present(found) == present(expected)


def test_a_stored_run_becomes_the_file_that_rollout_writes(gym, sample):
    groups = sample(COUNTER, ["5"])
    gym("export", groups[0]["run_id"], "--format", "groups", "--out", "groups.jsonl")
    assert read_groups("groups.jsonl") == groups


@pytest.mark.parametrize("form", ["parquet", "webdataset"])
def test_fields_that_come_late_or_from_later_versions_are_kept(gym, monkeypatch, form):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 1)
    tokens = {"token_ids": [5, 2**31 - 1], "loss_mask": [0, 1], "logprobs": [0.0, -0.1234567891234]}
    later = tokens | {"advantages": [0, 0.1], "weights": [1, 1]}
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    groups = [
        group("007", [rollout(1, sequences=[tokens], info={}, note=1)]),
        group("b", [rollout(0, sequences=[later], info={"answer": "7"})], plan={"0": [1, "x"]}),
        group("c", [rollout(0, messages=calling("{oops"), info={"answer": 7}, note="1"), None]),
        group("d", [rollout(1, messages=picture, rewards={"other": 2.0}, big=2**63)], env="other"),
    ]
    gym("export", save(groups), "--format", form, "--out", OUTS[form], "--keep-failed")
    assert present(read(OUTS[form])) == present(rows_of(groups))


def test_parquet_has_plain_columns_for_readers_other_than_datasets(gym):
    import pyarrow.parquet

    tokens = {"token_ids": [5], "loss_mask": [1], "logprobs": [-1], "advantages": [0.5]}
    file = save([group("a", [rollout(1, sequences=[tokens], messages=calling("{}"))])])
    gym("export", file, "--out", "o.parquet")
    (row,) = present(pyarrow.parquet.read_table("o.parquet").to_pylist())
    assert (row["sequences"], row["messages"]) == ([tokens], calling("{}"))


def test_failed_rollouts_are_left_out_unless_asked_for(gym):
    file = save([group("a", [0, None, 1])])
    said = gym("export", file, "--out", "o.jsonl").stderr
    assert "Wrote 2 rollouts to o.jsonl. Left out: 1 failed." in said
    gym("export", file, "--out", "o.jsonl", "--keep-failed")
    assert [row["failure"] for row in read("o.jsonl")] == [None, FAILURE, None]


@pytest.mark.parametrize("out", ["sft.jsonl", "sft.parquet"])
def test_sft_holds_solved_conversations_as_chat_templates_take_them(gym, out):
    tools = [rollout(1, messages=calling(text)) for text in ('{"x": "1"}', '{"y": [2]}')]
    silent = rollout(1, messages=[{"role": "user", "content": "Hi"}])
    file = save([group("a", [*tools, 0.5, None, silent])])
    said = gym("export", file, "--format", "sft", "--out", out).stderr
    expected = [calling({"x": "1"})[:-1], calling({"y": [2]})[:-1]]
    assert [present(row["messages"]) for row in read(out)] == expected
    assert "1 not solved, 1 failed, 1 without a reply" in said
    assert "2 of them call tools" in said
    gym("export", file, "--format", "sft", "--out", "all" + out, "--min-reward", -1)
    assert [row["reward"] for row in read("all" + out)] == [1, 1, 0.5]


def test_shards_hold_whole_groups_and_a_new_export_is_not_hidden_by_a_readers_cache(gym):
    def export(rewards, count):
        file = save([group(f"task.{n}", rewards) for n in range(count)])
        gym("export", file, "--format", "webdataset", "--out", "o", "--shard-size", 2)
        return json.loads(Path("o/index.json").read_text())

    index = export([0, 0, 0], 5)
    assert index["__kind__"] == "wids-shard-index-v1"
    assert [shard["nsamples"] for shard in index["shardlist"]] == [6, 6, 3]
    for shard in index["shardlist"]:
        data = Path("o", shard["url"]).read_bytes()
        assert (shard["filesize"], shard["md5sum"]) == (len(data), hashlib.md5(data).hexdigest())
    assert [row["task_id"] for row in read("o")] == [f"task.{n // 3}" for n in range(15)]
    Path("o/notes.txt").write_text("mine")
    (shard,) = export([1, 1, 1], 2)["shardlist"]
    assert [row["reward"] for row in read("o")] == [1] * 6
    assert sorted(os.listdir("o")) == ["index.json", "notes.txt", shard["url"]]


@pytest.mark.parametrize("form", OUTS)
def test_an_export_that_fails_halfway_leaves_the_earlier_one(gym, form):
    command = ("export", "groups.jsonl", "--format", form, "--out", OUTS[form])
    save([group("a", [1])])
    gym(*command)
    save([*[group("b", [1])] * 300, {"env": "toy"}])
    before = contents()
    assert "line 301" in gym.refusal(*command)
    assert contents() == before


def test_a_terminated_export_leaves_the_earlier_one_and_no_draft(tmp_path):
    (out := tmp_path / "o.jsonl").write_text("precious")
    command = [GYM, "export", "/dev/stdin", "--out", out]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=clean_environment()) as process:
        process.stdin.write((json.dumps(group("a", [1])) + "\n").encode() * 200)
        process.stdin.flush()
        eventually(lambda: any(draft.stat().st_size for draft in tmp_path.glob(".*.partial")))
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert contents(tmp_path) == {out: b"precious"}


@pytest.mark.parametrize("form", ["jsonl", "parquet", "webdataset"])
def test_memory_does_not_grow_with_the_run(gym, monkeypatch, form):
    def peak(count):
        long = rollout(1, messages=[{"role": "assistant", "content": "x" * 50_000}])
        file = save([group("a", [long], group_id=str(n)) for n in range(count)])
        tracemalloc.start()
        try:
            gym("export", file, "--format", form, "--out", OUTS[form])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(parquet, "BATCH_BYTES", 100_000)
    gym("export", save([group("a", [1])]), "--format", form, "--out", OUTS[form])  # Imports.
    assert peak(200) - peak(10) < 190 * 50_000 / 10


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "--out rollouts.parquet"),
        (("--out", "o"), "Give --format"),
        (("--out", "groups.jsonl"), "also a source"),
        (("--out", "o.parquet", "--format", "jsonl"), "writes no .parquet file"),
        (("--out", "o.jsonl", "--format", "sft"), "1 not solved, 1 failed). Give a lower"),
        (("--out", "o.jsonl", "--format", "sft", "--keep-failed"), "Leave out --keep-failed"),
        (("--out", "groups.jsonl/o.jsonl"), "Cannot write"),
        (("--out", ".", "--format", "jsonl"), "Is a directory"),
        (("--out", ".", "--format", "webdataset"), "not from `gym export`"),
    ],
)
def test_a_bad_export_is_refused_and_writes_nothing(gym, arguments, said):
    file = save([group("a", [0, None])])
    Path("index.json").write_text("{}")
    before = contents()
    assert said in gym.refusal("export", file, *arguments)
    assert contents() == before
