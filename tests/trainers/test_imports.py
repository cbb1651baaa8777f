"""What the adapters import, since a trainer's Python has few of the service's packages."""

import subprocess
import sys

SCRIPT = """
import sys
import forkgym.client, forkgym.trainers.shared_rollout_runner
print(*sys.modules)
"""


def test_the_adapters_import_none_of_the_services_packages():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True)
    loaded = {name.partition(".")[0] for name in done.stdout.decode().split()}
    assert "forkgym" in loaded
    assert not loaded & {"fastapi", "forkgym_servers", "prometheus_client", "psutil", "uvicorn"}
