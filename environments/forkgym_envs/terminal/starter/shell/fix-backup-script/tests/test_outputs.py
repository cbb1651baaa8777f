WANTED = ["a.conf", "web/a.conf", "my app/two words.conf", "odd.conf/inner.conf"]


def test_copies_the_tree(run, scratch):
    for name in [*WANTED, "notes.txt", "a.conf.bak"]:
        (scratch / "the source" / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / "the source" / name).write_text(name)
    (scratch / "decoy.conf").touch()
    done = run("bash", "/app/backup.sh", "the source", "the target")
    target = scratch / "the target"
    copies = {str(p.relative_to(target)): p.read_text() for p in target.rglob("*") if p.is_file()}
    assert copies == {name: name for name in WANTED}
    assert done.stdout.strip() == "4"


def test_missing_source(run):
    assert run("bash", "/app/backup.sh", "nowhere", "target").returncode == 2
