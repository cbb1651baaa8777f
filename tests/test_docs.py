"""The examples in the manual, run as they are written."""

import json
import re
import subprocess
import sys

import pytest
from tests.support import ROOT, served

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("environments/*/*/README.md")]


def example(page, language):
    return re.search(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)[1]


def run(program, page, language, service):
    code = example(page, language).replace("http://127.0.0.1:8000", service.url)
    return subprocess.check_output([program, "-c", code], text=True)


def test_the_readme_plays_an_episode_to_reward_one_and_reads_rollouts(appworld_service):
    replies = run("bash", "README.md", "bash", appworld_service)
    last = json.loads(replies[replies.rindex('{"episode_id"') :])
    assert (last["reward"], last["terminated"]) == (1.0, True)
    assert run(sys.executable, "README.md", "python", appworld_service).count(" 1.0 0.0 []") == 4


def test_the_example_environment_config_and_client_work_together(tmp_path):
    (file := tmp_path / "counter.py").write_text(example("docs/environments.md", "python"))
    (config := tmp_path / "gym.yaml").write_text(example("docs/configuration.md", "yaml"))
    with served(file, "appworld", "--no-model", "--config", config, wait="/healthz") as service:
        assert run(sys.executable, "docs/rest.md", "python", service) == "5 0.0\n6 1.0\n7 0.0\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
