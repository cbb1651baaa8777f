import os
import shutil


def test_builds_only_what_changed(run, scratch):
    shutil.copy("/app/book/Makefile", scratch)
    (scratch / "chapters").mkdir()
    for name in ("b", "a", "c"):
        (scratch / f"chapters/{name}.md").write_text(f"part {name}\n")
    run("make")
    assert (scratch / "book.txt").read_text() == "PART A\nPART B\nPART C\n"

    outputs = [scratch / name for name in ("build/a.txt", "build/b.txt", "book.txt")]
    for path in scratch.rglob("*"):
        os.utime(path, (1000, 2000 if path.suffix == ".txt" else 1000))
    run("make")
    assert [path.stat().st_mtime for path in outputs] == [2000, 2000, 2000]

    (scratch / "chapters/b.md").write_text("new\n")
    run("make")
    assert (scratch / "book.txt").read_text() == "PART A\nNEW\nPART C\n"
    assert outputs[0].stat().st_mtime == 2000

    run("make", "clean")
    assert not (scratch / "build").exists() and not (scratch / "book.txt").exists()
