def test_import(run):
    done = run("python3", "-c", "import slugs; print(slugs.slugify('Route 66: West!'))")
    assert done.stdout == "route-66-west\n"


def test_command(run):
    assert run("slugify", "Fork it,", "Twice").stdout == "fork-it-twice\n"
