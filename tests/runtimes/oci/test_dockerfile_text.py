"""What is read from a Dockerfile and its neighbours, before anything is built."""

import pytest
from tests.runtimes.oci.image_files import write_files

from forkgym.container_images import check_dockerfile
from forkgym.errors import BadRequest
from forkgym.runtimes.oci.aliases import find_alias
from forkgym.runtimes.oci.dockerfile.parser import read_dockerfile
from forkgym.runtimes.oci.dockerfile.variables import expand
from forkgym.runtimes.oci.worker.source_files import IgnoreRules, find_sources


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("ONBUILD RUN true", "ONBUILD is not supported"),
        ("RUN --mount=type=secret,id=a true", "--mount=type=secret is not supported"),
        ("RUN --mount=source=a,target=/a true", "--mount=type=bind is not supported"),
        ("RUN --mount=type=cache,from=a,target=/a true", "`from` is not supported"),
        ("RUN --security=insecure true", "RUN --security is not supported"),
        ("COPY --parents a/b /c/", "COPY --parents is not supported"),
        ("COPY --exclude=*.md . /c/", "COPY --exclude is not supported"),
        ("ADD https://example.test/a.git /a", "git repository is not supported"),
        ("COPY a", "needs a source and a destination"),
        ("WORKDIR", "needs an argument"),
        ("SHELL bash -c", "needs a JSON list"),
        ("RUNN true", "Did you mean 'RUN'"),
        ("RUN cat <<END\nEOF", "a line that is just END"),
        ("FROM a b", "FROM IMAGE AS NAME"),
    ],
)
def test_what_cannot_be_built_is_refused_with_its_line(tmp_path, line, problem):
    write_files(tmp_path, {"Dockerfile": f"FROM a\n# Note\n{line}\n"})
    with pytest.raises(BadRequest, match=f"Dockerfile, line 3: .*{problem}"):
        check_dockerfile(tmp_path / "Dockerfile")


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"", "no FROM"), (b"RUN true", "after a FROM"), ("FROM a".encode("utf-16"), "UTF-8")],
)
def test_a_file_that_is_no_dockerfile_is_refused(tmp_path, content, problem):
    with pytest.raises(BadRequest, match=problem):
        check_dockerfile(write_files(tmp_path, {"Dockerfile": content}) / "Dockerfile")


@pytest.mark.parametrize(
    ("text", "command", "heredocs"),
    [
        ("FROM a\nrun a \\ \n  # Note \\\n\n  b", "a   b", []),
        ("\ufeffFROM a\r\nRUN a \\\r\n b <<E\r\n# c\r\nE\r\n", "a  b <<E", ["# c\n"]),
        ("# escape=`\nFROM a\nRUN a\\ `\n b", "a\\  b", []),
        (
            "FROM a\nRUN a << 'E' && b <<-F\n1\\\nE\n\t2\n\tF",
            "a << 'E' && b <<-F",
            ["1\\\n", "2\n"],
        ),
        ("FROM a\nRUN a '<<E' <<<F $((1 << 2))", "a '<<E' <<<F $((1 << 2))", []),
        ("FROM a\nRUN cat <<E>/a\n1\nE", "cat <<E>/a", ["1\n"]),
        ("FROM a\nRUN a \\", "a", []),
    ],
)
def test_lines_are_joined_and_heredocs_are_kept_whole(tmp_path, text, command, heredocs):
    path = write_files(tmp_path, {"Dockerfile": text.encode()}) / "Dockerfile"
    (step,) = read_dockerfile(path).stages[0].steps
    assert (step.text, [heredoc.content for heredoc in step.heredocs]) == (command, heredocs)


@pytest.mark.parametrize(
    ("word", "value"),
    [
        (r"\$A$A${A}_$NONE$", "$Aa.b.ca.b.c_$"),
        (r'"it\'s \"$A\""', r'it\'s "a.b.c"'),
        ("${EMPTY:-x}${EMPTY-y}${NONE-z}${A:+p}${EMPTY:+q}${EMPTY+r}", "xzpr"),
        ("${NONE:-${A%.*}} ${A%%.*} ${A#*.} ${A##*.}", "a.b a b.c c"),
    ],
)
def test_variables_expand_as_in_a_shell(word, value):
    assert expand(word, {"A": "a.b.c", "EMPTY": ""}) == value


@pytest.mark.parametrize("word", ["${A/a/b}", "${NONE:?}", "'a", '"a', "${A"])
def test_a_word_that_cannot_be_expanded_is_an_error(word):
    with pytest.raises(ValueError, match=r"supported|must be set|closing"):
        expand(word, {"A": "a"})


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("*.md", "B.MD d d/c.md d/e d/e/f.py"),
        ("**/*.md\r\n# B.MD\r\n", "B.MD d d/e d/e/f.py"),
        ("/d/\n!d/e/*.py", "B.MD a.md d d/e d/e/f.py"),
        ("*\n!./d\nd/[a-c].m?", "d d/e d/e/f.py"),
        ("!a.md\n**", ""),
    ],
)
def test_dockerignore_decides_what_is_copied(tmp_path, rules, kept):
    write_files(tmp_path, dict.fromkeys(["a.md", "B.MD", "d/c.md", "d/e/f.py"], ""))
    found = find_sources(tmp_path, ["."], IgnoreRules(rules))
    assert [str(path.relative_to(tmp_path)) for _, path in found][1:] == kept.split()


@pytest.mark.parametrize("source", ["../secret", "up/secret", "absolute", "u*/secret"])
def test_a_source_cannot_leave_its_context(tmp_path, source):
    write_files(tmp_path, {"secret": "outside", "context/secret": "inside"})
    (tmp_path / "context/up").symlink_to("..")
    (tmp_path / "context/absolute").symlink_to("/secret")
    ((_, path),) = find_sources(tmp_path / "context", [source], IgnoreRules())
    assert path.read_text() == "inside"


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("python:3.13-slim", "exact"),
        ("library/python:3.13-slim@sha256:" + "0" * 64, "exact"),
        ("python:3.13-bookworm", "narrow"),
        ("python", "wide"),
        ("a.test/b/c:1", "mirror.test/b/c:1"),
        ("pythons", None),
    ],
)
def test_the_narrowest_alias_wins(name, image):
    aliases = {"python:*": "wide", "python:3.13*": "narrow", "python:3.13-slim": "exact"}
    found = find_alias(name, aliases | {"a.test/*": "mirror.test/*"})
    assert (found and found[1]) == image


def test_a_name_cannot_turn_an_alias_into_another_path():
    assert find_alias("a/../../etc", {"a/*": "/images/*"}) is None
    assert find_alias("/etc", {"*": "*"}) == ("*", "/etc")  # This is a name, which is then refused.
