"""Episodes with images, through verl's real dataset and worker."""

import pytest
from tests.images.samples import SHAPES
from tests.support import served
from tests.trainers import sides
from tests.trainers.test_verl import ROLLOUT, SCRIPTS, run_script

pytestmark = pytest.mark.integration

# verl's filter of long prompts needs qwen_vl_utils, and so torchvision.
ALWAYS = [f"{ROLLOUT}.n=2", "data.filter_overlong_prompts=False"]
CASES = {
    "shapes": {"overrides": ALWAYS},
    "stray": {"overrides": ALWAYS, "stray": True},
    "text": {"overrides": [*ALWAYS, "data.train_files=text.parquet"]},
    "sglang": {"overrides": [*ALWAYS, f"{ROLLOUT}.name=sglang"]},
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl-images")
    with served(SHAPES, sides.HERE / "side/flaky.py", "--no-model") as gym:
        done = sides.export(gym.url, "shapes", "--limit", 2, "--out", folder / "train.parquet")
        assert done.returncode == 0, done.stderr
        done = sides.export(gym.url, "flaky", "--limit", 2, "--out", folder / "text.parquet")
        assert done.returncode == 0, done.stderr
        (folder / "dev.parquet").symlink_to("train.parquet")
        done = run_script(SCRIPTS[0], folder, MODEL=folder / "model", DATA=folder)
        job = {"scripts": {SCRIPTS[0]: done.stdout.splitlines()[2:]}, "cases": {}}
        job["image_cases"] = CASES
        found = sides.start("verl_images", folder, job, venv="verl", FORKGYM_URL=gym.url)()
    return found | {"log": (folder / "log").read_text()}


def test_the_actor_gets_the_pixels_and_positions_that_sampling_had(report):
    assert report["shapes"]["prompt"] == ["image", "text"]
    rows = report["shapes"]["rows"].values()
    assert len(rows) == 4, report["log"][-4000:]
    for row in rows:
        assert (row["images"], len(row["sampled"])) == (2, 6)
        assert row["trained"] == pytest.approx(row["sampled"], abs=1e-3)
        assert row["other"] != pytest.approx(row["sampled"], abs=1e-2)


@pytest.mark.parametrize(
    ("case", "cause"), [("stray", "sampled <|image_pad|>"), ("sglang", "rollout.name=vllm.")]
)
def test_what_cannot_be_trained_on_exactly_gives_no_row(report, case, cause):
    assert report[case]["rows"] == {} and set(report[case]["status"].values()) == {"failure"}
    assert cause in report["log"]


def test_no_placeholder_may_be_sampled_after_a_prompt_of_text(report):
    assert len(report["text"]["rows"]) == 4, report["log"][-4000:]
