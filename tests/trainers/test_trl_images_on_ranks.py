"""Real TRL trainers on two ranks, of which only one has images."""

import pytest
from tests.images.samples import SHAPES
from tests.support import free_port, served
from tests.trainers import sides
from tests.trainers.test_trl_images import KINDS, PICTURES, TEXT, close

pytestmark = pytest.mark.integration


def test_a_rank_without_images_runs_the_vision_encoder_whenever_the_other_does(tmp_path):
    """Sharded weights need that. The second rank's episodes have only text, or fail."""
    prompts = PICTURES + PICTURES[:1] + TEXT
    config = {"gradient_accumulation_steps": 3}
    cases = {kind: {"kind": kind, "prompts": prompts, "config": config} for kind in KINDS}
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    world |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    with served(SHAPES, sides.HERE / "side/flaky.py", "--no-model") as gym:
        job = {"url": gym.url, "cases": cases, "exports": {}}
        ranks = [
            sides.start("trl_images", tmp_path / str(n), job, "trl", RANK=n, LOCAL_RANK=n, **world)
            for n in (0, 1)
        ]
        seeing, blind = (finish() for finish in ranks)
    for kind in KINDS:
        assert [row["images"] for row in seeing[kind]["rows"]] == [2] * 6
        assert [row["images"] for row in blind[kind]["rows"]] == [0] * 6
        assert blind[kind]["encoder_calls"] == seeing[kind]["encoder_calls"]
        assert "backward" in blind[kind]["encoder_calls"]
        for row in blind[kind]["rows"][:2]:
            assert row["loss"] and all(close(found, row["stock"]) for found in row["loss"])
            for candidates, expected in zip(row["sampled"], row["stock"], strict=True):
                assert any(close(found, expected) for found in candidates)
