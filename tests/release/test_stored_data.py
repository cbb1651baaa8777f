"""What a recorded release stored is read whole, and its unfinished runs go on."""

import lzma
import re

import pytest
from tests.release import reading
from tests.release.comparison import lost_data
from tests.release.corrections import corrected
from tests.release.harness import RECORDINGS, RELEASES, recorded, serving, unpack
from tests.release.stand_in import logprob_of

from forkgym.client import Client

pytestmark = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def old(release):
    return corrected(release, recorded(release, "data.json.xz"))


@pytest.fixture
def folder(release, tmp_path):
    return unpack(release, "data.tar.xz", tmp_path)


def groups_in(lines):
    return [line for line in lines if line["type"] == "group"]


@pytest.mark.parametrize("reader", reading.READERS)
def test_the_data_reads_as_it_did_in_the_release(old, folder, reader):
    assert lost_data(old[reader], reading.READERS[reader](folder, old["runs"])) == []


def test_unfinished_runs_go_on_with_no_lost_or_repeated_group(old, folder):
    now = reading.resumed(folder, old["runs"])
    assert now["weights"]["version"] == 1
    for name, planned in old["resumed"].items():
        *groups, end = now[name]
        assert (end["type"], end["status"]) == ("end", "done")
        assert [group["seq"] for group in groups] == list(range(1, len(planned) + 1))
        assert reading.identities(groups) == planned
        stored = groups_in(old["served"][name]["ndjson"])
        assert 0 < len(stored) < len(groups)
        assert lost_data(stored, groups[: len(stored)]) == []
        for rollout in (rollout for group in groups for rollout in group["rollouts"]):
            assert rollout["failure"] is None
            check_sampled_by(1, rollout["sequences"])
    acknowledged = old["served"]["interrupted"]["status"]["consumers"]["trainer"]
    assert now["consumer"] == now["interrupted"][acknowledged:]

    # The folder has been migrated and written to. The client reads all of it after a restart.
    with (
        serving(folder, "serve", *reading.ENVS, *reading.STATE, "--no-model") as http,
        Client(str(http.base_url)) as client,
    ):
        for name, run_id in old["runs"].items():
            wanted = groups_in(now.get(name) or old["served"][name]["ndjson"])
            groups = client.run(run_id).groups(after=wanted[0]["seq"] - 1, include_stale=True)
            assert lost_data(wanted, list(groups)) == []


def check_sampled_by(version, sequences):
    """The engine was started anew, so only the stored checkpoint can give these logprobs."""
    assert sequences
    for sequence in sequences:
        assert {span["version"] for span in sequence["policy_versions"]} == {version}
        marked = zip(sequence["token_ids"], sequence["loss_mask"], strict=True)
        assert sequence["logprobs"] == [logprob_of(version, t) * mask for t, mask in marked]


def test_the_recording_has_what_the_guard_is_for(old):
    runs = {name: old["served"][name] for name in old["runs"]}
    groups = [group for run in runs.values() for group in groups_in(run["ndjson"])]
    rollouts = [rollout for group in groups for rollout in group["rollouts"]]
    sequences = [sequence for rollout in rollouts for sequence in rollout["sequences"]]
    assert {group["tree"]["sampler"] for group in groups if "tree" in group} == {"tree", "mcts"}
    assert any(rollout["failure"] for rollout in rollouts)
    assert any(sequence["routed_experts"] for sequence in sequences)
    assert {0, 1} in [{span["version"] for span in s["policy_versions"]} for s in sequences]
    assert runs["linear"]["next for"] == {"trainer": 3, "logger": 2}
    assert runs["held"]["status"]["groups_held"] and runs["pruned"]["status"]["pruned"]
    assert runs["interrupted"]["status"]["interrupted"]
    assert all(old["exported"].values())


def test_the_recording_names_no_folder_and_no_internal_module(release):
    pattern = (
        rb"(?<!\w)/(tmp|home|root|work|usr|opt|var|Users)/|site-packages|forkgym_(servers|envs)"
    )
    pattern += rb"|forkgym\.(?!client|trainers)[a-z]"
    for path in (RECORDINGS / release).iterdir():
        data = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        assert re.search(pattern, data) is None, path.name
