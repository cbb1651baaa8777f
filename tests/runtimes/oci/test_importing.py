"""Importing images from registries, archives and folders, with the real skopeo."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tarfile

import pytest
from tests.containers import small_image
from tests.runtimes.oci.image_files import entry, link, oci_folder, output_of, tar_of
from tests.support import eventually, free_port

from forkgym import ContainerImage
from forkgym.container_images import ImageStore
from forkgym.errors import BadRequest, GymError

LOWER = tar_of(
    entry("d/", mode=0o750, uid=5),
    *map(entry, ("d/gone", "d/tree/deep", "d/opaque/old", "d/opaque/sub/old", "d/becomes-folder")),
    entry("d/becomes-file/old"),
    entry("d/owned", b"text", uid=1000, gid=42, mode=0o4750, mtime=86400),
    link("d/via", "opaque/../.."),
)
UPPER = tar_of(
    *map(entry, ("d/.wh.gone", "./d/.wh.tree", "d/opaque/sub/new", "d/opaque/.wh..wh..opq")),
    *map(entry, ("d/becomes-folder/", "/d/becomes-file", "d/kept", "d/.wh.kept", "d/via/d/linked")),
    link("d/hard", "d/owned", tarfile.LNKTYPE),
    entry("d/device", type=tarfile.CHRTYPE),
)
SETTINGS = {"Env": ["A=b=c"], "WorkingDir": "/d", "User": "0", "Entrypoint": ["start"]}


async def assert_is_the_test_image(image):
    assert (image.env["A"], image.workdir, image.entrypoint) == ("b=c", "/d", ("start",))
    with_tools = ContainerImage((*small_image().layers, *image.layers))
    script = "cd /d; find * -printf '%p:%y '; stat -c '%u:%g %a %h %Y' owned; stat -c '%u %a' ."
    assert await output_of(with_tools, script) == (
        "becomes-file:f becomes-folder:d hard:f kept:f linked:f opaque:d opaque/sub:d "
        "opaque/sub/new:f owned:f via:l 1000:42 4750 2 86400\n5 750\n"
    )


def skopeo_copy(source, destination, *flags):
    command = ["skopeo", "copy", "--quiet", *flags, f"oci:{source}", destination]
    subprocess.run(command, check=True)


@pytest.fixture
def layout(tmp_path):
    return oci_folder(tmp_path / "layout", [LOWER, UPPER], settings=SETTINGS)


@contextlib.contextmanager
def registry(folder):
    """Run Debian's docker-registry on loopback."""
    port = free_port()
    storage = {"filesystem": {"rootdirectory": str(folder / "registry")}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}
    (folder / "registry.yml").write_text(json.dumps(config))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (folder / "registry.log").open("w") as log:
        command = ["docker-registry", "serve", folder / "registry.yml"]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                eventually(listens, 120)
                yield f"127.0.0.1:{port}"
            finally:
                server.kill()


@pytest.mark.skipif(not shutil.which("skopeo"), reason="skopeo is not installed")
async def test_layers_apply_their_whiteouts_owners_and_links(store, layout):
    await assert_is_the_test_image(await store.get(layout))


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["oci-archive", "docker-archive", "dir"])
async def test_each_form_of_an_image_gives_the_same_files(
    empty_cache, layout, transport, monkeypatch
):
    skopeo_copy(layout, f"{transport}:{layout.with_name('image')}")
    path = layout.with_name("image").rename(layout.with_name("my image:1"))
    await assert_is_the_test_image(image := await ImageStore(empty_cache).get(path))
    monkeypatch.setenv("PATH", "")  # The same content is known wherever it is, without skopeo.
    assert await ImageStore(empty_cache).get(path.rename(layout.with_name("moved"))) == image


@pytest.mark.slow
async def test_a_layer_may_be_compressed_with_zstd(empty_cache, tmp_path):
    def compress(data):
        return subprocess.run(["zstd"], input=data, capture_output=True, check=True).stdout

    folder = oci_folder(tmp_path / "image", [LOWER, UPPER], compress, "zstd", SETTINGS)
    await assert_is_the_test_image(await ImageStore(empty_cache).get(folder))


@pytest.mark.slow
async def test_a_registry_is_asked_once_for_each_layer(empty_cache, layout, tmp_path):
    other = oci_folder(tmp_path / "other", [LOWER, tar_of(entry("other"))])
    with registry(tmp_path) as host:
        store = ImageStore(empty_cache, {"far.test/*": f"{host}/*"})
        flags = ("--dest-tls-verify=false", f"--digestfile={tmp_path / 'digest'}")
        skopeo_copy(layout, f"docker://{host}/a/b:1", *flags, "--format=v2s2")
        skopeo_copy(other, f"docker://{host}/other", *flags)
        first = await store.get("far.test/a/b:1")
        second = await store.get(f"{host}/other:any@{(tmp_path / 'digest').read_text()}")
        for name in ("a/b:2", "a/b@sha256:" + "0" * 64):
            with pytest.raises(GymError, match=r"(?s)Could not pull .*manifest unknown"):
                await store.get(f"{host}/{name}")
    await assert_is_the_test_image(first)
    assert first.layers[0] == second.layers[0]
    assert await store.get("far.test/a/b:1") == first
    index = json.loads((layout / "index.json").read_text())
    manifest = layout / "blobs" / index["manifests"][0]["digest"].replace(":", "/")
    shared = json.loads(manifest.read_text())["layers"][0]["digest"]
    log = (tmp_path / "registry.log").read_text().splitlines()
    assert sum('"GET /v2/' in line and shared in line for line in log) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "member",
    [
        entry("../out"),
        entry("a/../../out"),
        link("a", "../out", tarfile.LNKTYPE),
        entry("a/.wh..."),
    ],
)
async def test_a_path_that_leaves_the_folder_is_refused(store, tmp_path, member):
    with pytest.raises(GymError, match=r"leaves its folder|names no file"):
        await store.get(oci_folder(tmp_path / "image", [tar_of(member)]))


async def test_a_link_in_an_archive_cannot_reach_the_host(store, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("host")
    members = [link("etc", outside), link("up", "../" * 30 + str(outside)), entry("etc/new")]
    members += [entry("up/.wh.file"), entry("up/file", b"image")]
    (tmp_path / "root.tar").write_bytes(tar_of(*members))
    (layer,) = (await store.get(tmp_path / "root.tar")).layers
    assert (os.listdir(outside), (outside / "file").read_text()) == (["file"], "host")
    assert (layer / outside.relative_to("/") / "file").read_text() == "image"


@pytest.mark.slow
async def test_a_layer_that_does_not_match_its_digest_is_refused(empty_cache, tmp_path):
    store = ImageStore(empty_cache)
    changed = oci_folder(tmp_path / "changed", [LOWER], lambda _: b"\x1f\x8b" + UPPER)
    blob = max((changed / "blobs/sha256").iterdir(), key=os.path.getsize)
    blob.write_bytes(blob.read_bytes()[:-1] + b"x")
    with pytest.raises(GymError, match="Digest did not match"):
        await store.get(changed)
    rootfs = {"type": "layers", "diff_ids": ["sha256:" + "0" * 64]}
    with pytest.raises(GymError, match="and should have 0000"):
        await store.get(oci_folder(tmp_path / "lying", [LOWER], rootfs=rootfs))
    assert not list(empty_cache.glob("oci-unpacked/*/*/files"))


@pytest.mark.slow
async def test_an_image_that_cannot_work_here_is_refused(cache, tmp_path):
    with pytest.raises(BadRequest, match="built for s390x"):
        await ImageStore(cache).get(oci_folder(tmp_path / "a", [LOWER], architecture="s390x"))
    base = oci_folder(tmp_path / "b", [LOWER], settings={"OnBuild": ["RUN true"]})
    (tmp_path / "Dockerfile").write_text("FROM base")
    with pytest.raises(BadRequest, match="base has ONBUILD"):
        await ImageStore(cache, {"base": str(base)}).build(tmp_path)


async def test_a_path_that_holds_no_image_is_explained(store, tmp_path, monkeypatch):
    layout = oci_folder(tmp_path / "new", [UPPER])
    (tmp_path / "cut.tar").write_bytes(LOWER[:4200])
    problems = {"absent": "no image at", "cut.tar": "not a complete tar", "": "holds no Dockerfile"}
    for name, problem in problems.items():
        with pytest.raises(BadRequest, match=problem):
            await store.get(tmp_path / name)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(GymError, match="apt-get install skopeo"):
        await store.get(layout)
