"""Teachers in real engines, against a recomputation by stock transformers."""

import json
import shlex

import pytest
from benchmarks.teacher import differences, sample
from tests.images import families
from tests.images.samples import SHAPES
from tests.sampling.searching import trained
from tests.servers.model.conftest import vllm_venv  # noqa: F401
from tests.support import GYM, eventually, read_groups, run_gym, running, served
from tests.test_docs import blocks

from forkgym.client import Client

pytestmark = pytest.mark.timeout(1800)


def check(rollouts):
    assert [len(rollout["turns"]) > 1 for rollout in rollouts] == [True, True]
    assert max(differences(rollouts)) < 1e-3


@pytest.mark.slow
def test_the_guides_command_gives_the_logprobs_of_stock_transformers(tmp_path):
    (command,) = blocks("docs/guides/distillation.md", "sh")
    done = run_gym(*shlex.split(command.replace("\\\n", ""))[1:], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    check(read_groups(tmp_path / "taught.jsonl")[0]["rollouts"])


@pytest.mark.integration
def test_a_real_vllm_gives_them_too():
    check(sample("vllm", limit=1, group_size=2, max_tokens=8))


@pytest.mark.integration
@pytest.mark.parametrize(("engine", "kind"), [("transformers", "qwen3_vl"), ("vllm", "idefics3")])
def test_a_teacher_sees_the_images_and_outlives_kills(engine, kind, tmp_path, request):
    gym = request.getfixturevalue("vllm_venv") / "bin/gym" if engine == "vllm" else GYM
    student, teacher = (families.save_model(tmp_path / str(n), kind, n) for n in range(2))
    models = {"large": {"model": str(teacher), "engine": engine, "max_model_len": 512}}
    flags = ["--engine", engine, "--model", student, "--max-model-len", 512]
    flags += ["--second-models", json.dumps(models), "--state-dir", tmp_path / "state"]
    settings = {"limit": 3, "group_size": 2, "max_tokens": 4, "max_unacked": 1}
    with served(SHAPES, *flags, gym=gym) as service, Client(service.url) as client:
        run = client.start_run("shapes", teacher="large", **settings)
        eventually(lambda: run.status()["groups_done"] == 1, seconds=600)
        engines = [each for each in service.descendants() if "--uds" in each.cmdline()]
        [each for each in engines if str(teacher) in each.cmdline()][-1].kill()
        run.ack("test", 1)
        eventually(lambda: run.status()["groups_done"] == 2, seconds=600)
        assert "Starting it again" in service.output()
        processes = service.descendants()
        service.process.kill()
    eventually(lambda: not running(processes))
    with served(SHAPES, *flags, gym=gym) as service, Client(service.url) as client:
        (run := client.run(run.id)).ack("test", 2)
        eventually(lambda: run.status()["groups_done"] == 3, seconds=600)
        run.ack("test", 3)
        sequences = [s for g in run.groups() for r in g["rollouts"] for s in r["sequences"]]
    assert len(sequences) == 6
    for sequence in sequences:
        places, images = trained(sequence), families.opened_images(sequence)
        expected = families.recomputed_logprobs(teacher, sequence["token_ids"], images, places)
        assert len(images) == 2
        found = [sequence["teacher_logprobs"][at] for at in places]
        assert found == pytest.approx(expected, abs=1e-3)
