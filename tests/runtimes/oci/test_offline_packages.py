"""Scripts that install packages must run unedited in a container that has no network."""

import functools
import http.server
import json
import platform
import subprocess
import tarfile
import textwrap
import threading
from pathlib import Path

import pytest
from tests.containers import SYSTEM_PYTHON, small_image
from tests.runtimes.oci.image_files import output_of, write_files
from tests.support import CACHE

from forkgym import Container
from forkgym.container_images import ImageStore
from forkgym.errors import GymError
from forkgym.runtimes.oci.offline.script_needs import PythonInstall, read_needs

SHARED_CACHE = CACHE / "terminal"  # The starter tasks use the same Debian base.
INSTALL_UV = "curl -LsSf https://uv.example/uv/0.9.5/install.sh | sh\n. $HOME/.local/bin/env\n"


@pytest.fixture
def needs_of(tmp_path):
    def read(script, others=None):
        write_files(tmp_path, {"test.sh": script, **(others or {})})
        return read_needs([tmp_path / "test.sh"], {"/tests": tmp_path}, {"DIR": "/tests"}, "/app")

    return read


@pytest.mark.parametrize(
    ("script", "install"),
    [
        (
            "pip3 install -q a==1 'b>=2,<3' \\\n c[d] 2>&1 | tail",
            ("pip", "python3", "a==1 b>=2,<3 c[d]"),
        ),
        ("python3.9 -m pip install --no-deps -t /x a # b", ("pip", "python3.9", "a --no-deps")),
        ("V=1; if true; then sudo -E timeout 9 pip install a==$V; fi", ("pip", "python3", "a==1")),
        ('for p in a b; do pip install "$p" >/dev/null; done', ("pip", "python3", "a b")),
        ("out=$(pip install a${PIN:-==2})", ("pip", "python3", "a==2")),
        ("uv venv -p 3.12 .v\nuv pip install a", ("uv", "3.12", "a")),
        (
            "uvx -p 3.13 -w a==1 --with=b,c[d,e] t@2 -p x --with y",
            ("uv", "3.13", "t==2 a==1 b c[d,e]"),
        ),
        ("uv tool run --from a tool", ("uv", "", "a")),
        ("uv run --with a pytest -p no:cache -r A", ("uv", "", "a")),
        ("uv add a", ("uv add", "", "a")),
        ("cat > r.txt <<'E'\na  # it's\nE\npip install -r /app/r.txt", ("pip", "python3", "a")),
        ('cd "$(dirname "$0")" && pip install -r r.txt', ("pip", "python3", "listed")),
        ("source $DIR/inner.sh", ("pip", "python3", "inner")),
        ("bash -c 'pip install a'", ("pip", "python3", "a")),
        (b"\xef\xbb\xbfpip install \\\r\n a\r\n", ("pip", "python3", "a")),
    ],
)
def test_python_packages_are_found(needs_of, script, install):
    needs = needs_of(
        script, {"r.txt": "listed\n", "inner.sh": "pip install inner; . $DIR/inner.sh"}
    )
    assert needs.python[-1] == PythonInstall(*install[:2], tuple(install[2].split()))
    assert not needs.unavailable


def test_debian_packages_uv_and_local_paths_are_found(needs_of):
    script = """
        FRONTEND=none apt-get -o Acquire::Retries=3 -y install g++ ab=1:2.0-1 ./b.deb
        cd lib && pip install -e .[dev] -r ../r.txt
    """
    needs = needs_of(INSTALL_UV + textwrap.dedent(script))
    assert (needs.apt, needs.uv) == ([("g++", "ab=1:2.0-1")], "0.9.5")
    assert needs.python[0].paths == (("-r", "/app/r.txt"), ("", "/app/lib/.[dev]"))


def test_text_that_only_looks_like_a_download_is_ignored(needs_of):
    script = """
        # pip install a
        echo "try pip install b
        apt-get install c" $((1 << 2))
        cat <<-E > notes
        pip install d  # It's text.
        E
        curl http://localhost:80/a http://127.0.0.1/b https://server/c; git clone /repo
        pip install --index-url http://localhost:8080/simple own
    """
    needs = needs_of(script)
    assert (needs.apt, needs.python, needs.uv, needs.unavailable) == ([], [], None, [])


@pytest.mark.parametrize(
    "command",
    [
        "git clone https://a.example/b",
        "wget -q https://a.example/data.csv",
        "npm install left-pad",
        "uv python install 3.9",
        "pip install git+https://a.example/b",
        "pip install torch --index-url https://a.example/cpu",
        "pip install $(cat wanted)",
        "apt-get install $UNSET",
    ],
)
def test_a_download_that_cannot_be_mirrored_is_named(needs_of, command):
    assert needs_of(f"true\n{command} && true").unavailable == [command]


async def offline_output(store, image, folder, script):
    write_files(folder, {"test.sh": script})
    files = {"/tests": folder}
    packages = await store.offline_packages(image, [folder / "test.sh"], files=files)
    assert packages.unavailable == ()
    assert not list(packages.folder.rglob("test.sh"))
    options = {"env": packages.env(image.env["PATH"]), "copies": files}
    mounts = {packages.mount_point: packages.folder}
    return await output_of(image, "bash -e /tests/test.sh", mounts=mounts, **options)


@pytest.mark.slow
async def test_apt_installs_offline_on_the_debian_base(tmp_path):
    store = ImageStore(SHARED_CACHE)
    script = "apt-get install -y hello > /dev/null 2>&1; hello; stat -c %G /etc/shadow"
    shown = await offline_output(store, await store.get("forkgym/debian"), tmp_path, script)
    assert shown == "Hello, world!\nshadow\n"


@pytest.mark.slow
async def test_uv_installs_offline(tmp_path):
    store = ImageStore(SHARED_CACHE)
    image = await store.get(small_image(python=True).layers[0])
    script = INSTALL_UV + "uv --version | cut -c-8; uv run -q --with six==1.16.0 python -m six"
    assert await offline_output(store, image, tmp_path, script) == "uv 0.9.5\n"


@pytest.mark.integration
async def test_a_script_can_install_the_python_that_it_then_uses(tmp_path):
    store = ImageStore(SHARED_CACHE)
    base = await store.get("forkgym/debian")
    script = """
        apt-get update -qq
        apt-get install -qq -y --no-install-recommends python3 > /dev/null 2>&1
        uv venv --quiet --seed /v && /v/bin/pip install --quiet -r /tests/requirements.txt
        /v/bin/python -c 'import six; print(six.__version__)'
        uvx --quiet --with iniconfig==2.0.0 pyflakes@3.2.0 --version | cut -c-5
        eval 'uv pip install --python /v idna' 2> /dev/null || echo absent
    """
    write_files(tmp_path, {"requirements.txt": "six==1.16.0"})
    script = INSTALL_UV + textwrap.dedent(script)
    assert await offline_output(store, base, tmp_path, script) == "1.16.0\n3.2.0\nabsent\n"


@pytest.mark.integration
async def test_a_verifier_can_run_a_uv_project_that_the_policy_has_added_to(tmp_path):
    store = ImageStore(SHARED_CACHE)
    project = '[project]\nname = "a"\nversion = "1"\ndependencies = ["six==1.16.0"]'
    scripts = {"solve.sh": "uv add -q idna", "test.sh": "uv run -q python -c 'import idna, six'"}
    write_files(tmp_path, {name: f"{INSTALL_UV}cd /app\n{text}" for name, text in scripts.items()})
    image = await store.get(small_image(python=True).layers[0])
    image = await store.derive(image, f"mkdir /app; echo '{project}' > /app/pyproject.toml")
    packages = None
    async with await Container.start(image) as container:
        for name in ("solve", "test"):
            script = tmp_path / f"{name}.sh"
            packages = await store.offline_packages(image, [script], name=name, including=packages)
            result = await container.execute(
                ["bash", "-ec", script.read_text()],
                env=packages.env(image.env["PATH"]),
                mounts={packages.mount_point: packages.folder},
            )
            assert result.status == 0, result.output


@pytest.mark.integration
async def test_a_package_that_does_not_exist_fails_the_build(tmp_path):
    store = ImageStore(SHARED_CACHE)
    with pytest.raises(GymError, match=r"(?s)test\.sh installs.*Version '0' for 'bash' was not"):
        await offline_output(
            store, await store.get("forkgym/debian"), tmp_path, "apt install bash=0"
        )


@pytest.mark.integration
async def test_uv_gets_the_python_that_the_image_lacks(store, tmp_path, monkeypatch):
    """A server of ours plays uv's source of Pythons, with a copy of the system's."""
    ask = [SYSTEM_PYTHON, "-c", "import sys; print(*sys.version_info[:3])"]
    major, minor, patch = map(int, subprocess.check_output(ask).split())
    name = f"python{major}.{minor}"
    with tarfile.open(tmp_path / "python.tar.gz", "w:gz", compresslevel=1, dereference=True) as tar:
        tar.add(Path(SYSTEM_PYTHON), f"python/bin/{name}")
        tar.add(f"/usr/lib/{name}", f"python/lib/{name}")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        download = {"name": "cpython", "os": "linux", "libc": "gnu", "url": f"{url}/python.tar.gz"}
        download |= {"arch": {"family": platform.machine(), "variant": None}}
        download |= {"major": major, "minor": minor, "patch": patch, "prerelease": ""}
        write_files(tmp_path, {"list.json": json.dumps({name: download})})
        monkeypatch.setenv("UV_PYTHON_DOWNLOADS_JSON_URL", f"{url}/list.json")
        image = await store.get(small_image(python=True).layers[0])
        image = await store.derive(image, "rm -r /usr/bin/python3* /usr/lib/python3*")
        code = "import six, sys; print(sys.base_prefix)"
        script = f"uv run -q -p {major}.{minor} --with six python -c '{code}'"
        script = INSTALL_UV.replace("0.9.5/", "") + script
        prefix = await offline_output(store, image, tmp_path / "tests", script)
        server.shutdown()
    assert prefix.startswith("/opt/forkgym/packages/python/cpython-")
