"""Which files must be the same on every node."""

import pytest

from forkgym_servers.cluster.worker_config import signatures
from forkgym_servers.settings_loading import load_settings
from forkgym_servers.setup_from_settings import load_environments

FILES = {
    "graded_nearby.py": """
from forkgym import Environment, Task

class Nearby(Environment):
    def tasks(self, split):
        return [Task("a")]

    def reward(self):
        import nearby_grader
""",
    "nearby_grader.py": "from nearby_rules import strict\nimport graded_nearby\n",
    "nearby_rules/__init__.py": "",
    "nearby_rules/strict.py": "from . import limits\n",
    "nearby_rules/limits.py": "not Python at all\n",
    "train.py": "import graded_nearby\n",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neighbours")
    (folder / "nearby_rules").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("name", FILES)
def test_a_file_counts_if_the_environment_can_import_it(folder, name):
    settings = load_settings({}, None)
    envs = load_environments([str(folder / "graded_nearby.py")], settings)
    before = signatures(envs, settings)
    (folder / name).write_text(FILES[name] + "# An older copy.\n")
    assert (signatures(envs, settings) == before) == (name == "train.py")
