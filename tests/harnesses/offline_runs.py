"""Samples a group with the real command, where loopback is the only network."""

import json
import os
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tests.support import CACHE, GYM, ROOT, read_groups

from forkgym import Tokenizer

SIDE = Path(__file__).with_name("side")
# A connection or a name lookup for another machine would raise one of these counters.
STRAY = ("IpOutNoRoutes", "Ip6OutNoRoutes", "UdpOutDatagrams", "Udp6OutDatagrams")


class Sampled(NamedTuple):
    rollouts: list[dict]
    """The group's rollouts, the worst first."""
    replies: list[list[list[str]]]
    """The trained texts of each sequence of each rollout."""


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def run_offline(folder, script, *arguments, gym=GYM, path=(), env=None):
    """Run `gym rollout` with the scripted engine of `offline_run.py`, in a home of its own."""
    (folder / "script.json").write_text(json.dumps(script))
    search = os.pathsep.join(map(str, [*path, os.environ["PATH"], "/usr/sbin"]))
    variables = {"PATH": search, "HOME": folder, "GYM_CACHE_DIR": CACHE, "COLUMNS": 1000}
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, SIDE])), **(env or {})}
    rollout = [gym, "rollout", *arguments, "--limit", 1, "--group-size", 2, "--out", "out.jsonl"]
    command = ["unshare", "--net", sys.executable, SIDE / "offline_run.py", *rollout]
    done = subprocess.run(
        [*map(str, command)],
        env={name: str(value) for name, value in variables.items()},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert (folder / "report.json").exists(), done.stderr[-4000:]
    network = json.loads((folder / "report.json").read_text())["network"]
    assert {name: network.get(name, 0) for name in STRAY} == dict.fromkeys(STRAY, 0)
    return done


def sample_offline(folder, script, *arguments, **options):
    """Return a group, after checking each trained token against what the engine saw and said."""
    done = run_offline(folder, script, *arguments, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    (group,) = read_groups(folder / "out.jsonl")
    rollouts = sorted(group["rollouts"], key=lambda rollout: rollout["reward"])
    assert [rollout["failure"] for rollout in rollouts] == [None, None]
    report = json.loads((folder / "report.json").read_text())
    assert report["network"]["TcpActiveOpens"] > 0, "The kernel does not count in this namespace."
    logprobs = {tuple(made["token_ids"]): made["logprobs"] for made in report["calls"]}
    tokenizer = Tokenizer.load(folder / "model")

    def replies(sequence):
        token_ids, end = sequence["token_ids"], 0
        for is_trained, run in groupby(sequence["loss_mask"]):
            start, end = end, end + len([*run])
            if is_trained:
                sampled = logprobs[tuple(token_ids[:end])]
                assert sequence["logprobs"][end - len(sampled) : end] == sampled
                yield tokenizer.decode(token_ids[start:end]).removesuffix("<|im_end|>")

    return Sampled(rollouts, [[[*replies(s)] for s in each["sequences"]] for each in rollouts])
