"""Building Dockerfiles, and looking at the result from inside a container."""

import functools
import gzip
import http.server
import threading

import pytest
from tests.runtimes.oci.image_files import digest_of, entry, output_of, tar_of, write_files

from forkgym.container_images import ImageStore
from forkgym.errors import BadRequest, GymError
from forkgym.runtimes.oci import layer_cache


@pytest.fixture
def build(store, tmp_path):
    async def build(dockerfile, files=None, **options):
        write_files(tmp_path, {"Dockerfile": dockerfile, **(files or {})})
        return await store.build(tmp_path, **options)

    return build


async def test_stages_arguments_heredocs_and_owners_work_together(build):
    dockerfile = """
        # syntax=docker/dockerfile:1
        ARG BASE=small WORD=global
        FROM --platform=$BUILDPLATFORM ${BASE} AS Maker
        ARG WORD
        ARG COUNT=1
        RUN <<END
        mkdir /out
        echo "$WORD $COUNT" > /out/made && chown 7:8 /out/made
        END
        FROM ${BASE} AS unused
        RUN false
        FROM ${BASE}
        ENV A="a b" EMPTY=$WORD
        ENV PATH /app/bin:$PATH
        COPY --from=maker /out /app/
        COPY --chown=nobody:5 --chmod=640 data/*.txt <<note /app/
        $A \\$A
        note
        USER nobody
        CMD ["serve"]
    """
    files = {"data/a.txt": "a\n", "data/b.txt": "", ".dockerignore": "data/b.txt"}
    image = await build(dockerfile, files, build_args={"COUNT": "2"})
    assert await output_of(image, "cd /app; stat -c '%n %u:%g %a' *; cat *; id -u") == (
        "a.txt 65534:5 640\nmade 7:8 644\nnote 65534:5 640\na\nglobal 2\na b $A\n65534\n"
    )
    assert image.env["PATH"].startswith("/app/bin:/usr/local/sbin:")
    assert (set(image.env), image.env["EMPTY"], image.cmd) == (
        {"A", "EMPTY", "PATH"},
        "",
        ("serve",),
    )


async def test_equal_steps_share_layers_and_a_changed_file_is_built_again(build, tmp_path):
    start = "FROM small\nRUN mktemp > /random\nCOPY a /\n"
    first = await build(start, {"a": "1"})
    (tmp_path / "a").touch()
    assert await build("# Other\r\n" + start.replace("\n", "\r\n") + "LABEL a=b") == first
    second = await build(start, {"a": "2"})
    assert second.layers[:2] == first.layers[:2]
    assert await output_of(second, "cat /a") == "2"


async def test_a_failed_command_shows_its_line_and_output(build):
    with pytest.raises(GymError, match=r"(?s)line 2: RUN echo .* exit status 3\.\nno luck$"):
        await build("FROM small\nRUN echo no 'luck' && exit 3")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("COPY absent /", "absent is missing"),
        ("COPY hidden /", "hidden is listed in .dockerignore"),
        ("ENV A", "A is not of the form NAME=VALUE"),
        ("COPY --chmod=u+x a /", "octal"),
        ("COPY --from=later a /\nFROM small AS later\nCOPY --from=0 a /", "must come before"),
        ("FROM --platform=linux/s390x small", "asks for linux/s390x"),
        ("FROM /etc", "not the name of an image"),
    ],
)
async def test_a_mistake_is_reported_with_its_line(build, line, problem):
    with pytest.raises(BadRequest, match=f"line 2: .*{problem}"):
        await build(f"FROM small\n{line}", {"a": "", "hidden": "", ".dockerignore": "hidden"})


@pytest.mark.slow
async def test_copy_places_files_as_docker_does(build, tmp_path):
    files = {"a": "a", "b c": "", "d/e/f": "f", "pack.tgz": gzip.compress(tar_of(entry("x/y")))}
    (write_files(tmp_path, files) / "d/link").symlink_to("/etc/passwd")
    (tmp_path / "d/e/up").symlink_to("../../a")
    dockerfile = """
        FROM small
        WORKDIR /w/sub
        WORKDIR ..
        COPY a renamed
        COPY a sub
        COPY ["b c", "d", "new/"]
        COPY d /bin
        COPY none* pack.tgz .
        ADD pack.tgz a unpacked/
    """
    listing = await output_of(await build(dockerfile), "find . ! -type d | sort; cat /usr/bin/e/f")
    assert listing.split("\n") == [
        *("./new/b c", "./new/e/f", "./new/e/up", "./new/link", "./pack.tgz", "./renamed"),
        *("./sub/a", "./unpacked/a", "./unpacked/x/y", "f"),
    ]
    with pytest.raises(GymError, match="several sources"):
        await build("FROM small\nCOPY a pack.tgz /new")
    with pytest.raises(GymError, match="/etc/passwd has no alice"):
        await build("FROM small\nCOPY --chown=alice a /")


@pytest.mark.slow
async def test_run_uses_the_shell_user_and_mounts_that_it_is_given(build):
    dockerfile = """
        FROM small
        RUN --mount=type=cache,target=/root/.cache touch /root/.cache/gone
        RUN --network=none test $(grep -c : /proc/net/dev) = 1
        USER nobody
        WORKDIR /home/n
        SHELL ["/bin/bash", "-c"]
        RUN [[ -w . ]] && cat <<'A' > one && cat <<B > two
        $HOME
        A
        $HOME
        B
        RUN ["touch", "$three"]
        RUN <<END
        #!/bin/bash -u
        echo $- > four
        END
        USER root
    """
    shown = await output_of(
        await build(dockerfile), "ls -A . /root/.cache; cat one two four; ls -A /"
    )
    assert shown.startswith(".:\n$three\nfour\none\ntwo\n\n/root/.cache:\n$HOME\n/tmp\nhuB\n")
    assert "forkgym" not in shown


@pytest.mark.slow
async def test_the_hosts_proxy_and_certificates_reach_a_build_but_not_its_image(
    build, tmp_path, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(write_files(tmp_path, {"ca": "authority"}) / "ca"))
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("HF_TOKEN", "secret")
    image = await build('FROM small\nRUN echo $(cat "$PIP_CERT") $https_proxy $HF_TOKEN > /seen')
    seen = await output_of(image, "cat /seen; env | grep -ci 'proxy\\|cert' || true")
    assert seen == "authority http://127.0.0.1:1\n0\n"


@pytest.mark.slow
async def test_add_downloads_a_url_and_checks_it(build, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        line = f"FROM small\nADD --checksum=%s http://127.0.0.1:{server.server_port}/a.txt /d/"
        image = await build(line % digest_of(b"a"), {"a.txt": "a"})
        with pytest.raises(BadRequest, match="has the checksum"):
            await build(line % digest_of(b"b"))
        server.shutdown()
    assert await output_of(image, "cat /d/a.txt") == "a"


@pytest.mark.slow
async def test_a_command_that_never_ends_is_stopped(build):
    with pytest.raises(GymError, match="limit on time"):
        await build("FROM small\nRUN sleep 1000", timeout=0.2)


@pytest.mark.slow
async def test_a_deep_image_is_merged(build, monkeypatch):
    monkeypatch.setattr(layer_cache, "MAX_LAYERS", 2)
    image = await build("FROM small\nRUN touch /a /b && chown 9 /b\nRUN rm /a /usr/bin/yes")
    assert len(image.layers) == 1
    assert await output_of(image, "test ! -e /a -a ! -e /bin/yes; stat -c %u /b") == "9\n"


@pytest.mark.slow
async def test_an_alias_can_be_a_dockerfile_and_an_image_can_be_derived(cache, aliases, tmp_path):
    write_files(tmp_path, {"own/Dockerfile": "FROM small\nUSER nobody", "files/a[1]": "a"})
    store = ImageStore(cache, aliases | {"*": str(tmp_path / "own")})
    files = {"/in": tmp_path / "files", "/b": tmp_path / "files/a[1]"}
    image = await store.derive(await store.get("a.test/any:1"), "cat /in/* /b > /c", files)
    assert await output_of(image, "cat /c; id -u") == "aa65534\n"
