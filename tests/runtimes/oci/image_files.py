"""Writes images and build contexts for the tests, and looks into the images that are built."""

import gzip
import hashlib
import io
import json
import tarfile
import textwrap

from forkgym import Container
from forkgym.runtimes.oci.importing import ARCHITECTURE

MEDIA = "application/vnd.oci.image"


def entry(name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    if name.endswith("/"):
        member.type, member.mode = tarfile.DIRTYPE, 0o755
    for field, value in fields.items():
        setattr(member, field, value)
    return member, content


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, type=kind, linkname=str(target))


def tar_of(*entries):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for member, content in entries:
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def digest_of(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def oci_folder(folder, layers, compress=gzip.compress, kind="gzip", settings=None, **fields):
    """Write an OCI layout with these tar archives as its layers."""
    (folder / "blobs" / "sha256").mkdir(parents=True)

    def blob(data, media):
        (folder / "blobs" / digest_of(data).replace(":", "/")).write_bytes(data)
        return {"mediaType": f"{MEDIA}.{media}", "digest": digest_of(data), "size": len(data)}

    config = {
        "architecture": ARCHITECTURE,
        "os": "linux",
        "config": settings or {},
        "rootfs": {"type": "layers", "diff_ids": list(map(digest_of, layers))},
    }
    manifest = {
        "schemaVersion": 2,
        "config": blob(json.dumps(config | fields).encode(), "config.v1+json"),
        "layers": [blob(compress(layer), f"layer.v1.tar+{kind}") for layer in layers],
    }
    manifests = [blob(json.dumps(manifest).encode(), "manifest.v1+json")]
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        (folder / name).write_bytes(data)
    return folder


async def output_of(image, script, **options):
    async with await Container.start(image) as container:
        result = await container.execute(["/bin/bash", "-ec", script], **options)
    assert result.status == 0, result.output
    return result.output
