"""The marks of constrained tokens, from a recorded call to what a trainer reads."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest
import torch
from tests.constrained.stand_in_model import FORCED, TOOLS, Willful

from forkgym.analysis.export.parquet import write_parquet
from forkgym.client import mask_logprob_errors
from forkgym.client.padded_batches import NumpyDecoder, padded_batch
from forkgym.constrained.free_then_constrained_sampling import StagedEngine
from forkgym.constrained.reply_plan import Demands, plan_reply
from forkgym.engines.protocol import Generation, Sampling
from forkgym.errors import BadRequest
from forkgym.group_packing import pack, unpack
from forkgym.tokens.call_tree import Context, sequences


def rollout(*constrained):
    """Each turn has two given tokens and three sampled ones."""
    calls = []
    for number, count in enumerate(constrained):
        reply = Generation(
            token_ids=[7, 8, 9], logprobs=[-0.5] * 3, finish_reason="stop", constrained=count
        )
        context = Context(calls[-1] if calls else None, [1, 2], False)
        calls.append(context.complete(number, reply, False))
    scores = {"reward": 1.0, "advantage": 1.0, "failure": None, "has_tokens": True}
    return scores | {"messages": [], "sequences": sequences(calls)}


@pytest.mark.parametrize("reply", ["No.", "<think>Hmm.", "<think>Hmm.</think>No."])
async def test_the_stages_of_a_turn_join_with_their_versions_and_routed_experts(reply):
    class Updated(Willful):
        """Gets new weights for each call, and again after the call's second token."""

        async def generate(self, *call, session):
            turn, version = await super().generate(*call, session=session), 2 * len(self.calls)
            changes = ((2, version + 1),) if len(turn.token_ids) > 2 else ()
            return replace(turn, version=version, version_changes=changes)

    engine = Updated(reply)
    prompt = engine.tokenizer.prompt([{"role": "user", "content": "Go."}])
    plan = plan_reply(Demands(tools=TOOLS[1:], calls="required"), engine.tokenizer, prompt)
    sampling = Sampling(max_tokens=999, routes_from=0, seed=1)
    turn = await StagedEngine(engine, plan).generate(prompt.token_ids, sampling, session="")
    (sequence,) = sequences([Context(None, prompt.token_ids, False).complete(0, turn, True)])

    ((start, end),) = (span.values() for span in sequence["constrained"])
    assert [*range(start, end)] == [n for n, p in enumerate(sequence["logprobs"]) if p == FORCED]
    versions = [span["version"] for span in sequence["policy_versions"]]
    assert versions == ([4, 5] if reply == "No." else [2, 4, 5, 6, 7])
    assert sequence["policy_versions"][-2]["start"] == start
    assert list(turn.routes.data[::4]) == [at % 256 for at in range(end - 1)]
    assert len({call.seed for call in engine.calls}) == len(engine.calls)


def test_marks_survive_packing_batching_and_parquet(tmp_path):
    rollouts = [rollout(0, 0, 0), rollout(2, 0, 3)]
    spans = [{"start": 3, "end": 5}, {"start": 12, "end": 15}]
    assert "constrained" not in rollouts[0]["sequences"][0]
    assert rollouts[1]["sequences"][0]["constrained"] == spans

    packed = pack({"rollouts": rollouts})
    assert unpack(packed, 1)["rollouts"] == rollouts
    batch = padded_batch([unpack(packed, 1, NumpyDecoder())], pad_id=0)
    assert np.argwhere(batch.constrained).tolist() == [[1, at] for at in (3, 4, 12, 13, 14)]

    write_parquet(rollouts, tmp_path / "rows.parquet")
    rows = pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist()
    assert [row["sequences"][0]["constrained"] for row in rows] == [None, spans]


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_the_logprob_check_compares_only_free_tokens_and_trains_on_all(array):
    sampled, trained = [[-1.0, 0.0]] * 3, [[1, 1]] * 3
    recomputed = array([[-1.0, -20.0], [-2.0, -20.0], [-9.0, -20.0]])
    marks = np.array([[0, 1], [0, 1], [1, 1]], bool)
    mask, errors = mask_logprob_errors(sampled, recomputed, trained, constrained=marks)
    assert mask.tolist() == [[1, 1], [0, 0], [1, 1]]
    assert errors.tolist() == pytest.approx([1, np.e, 1])
    with pytest.raises(BadRequest, match="Slice both"):
        mask_logprob_errors(sampled, recomputed, trained, constrained=marks[:, 1:])
