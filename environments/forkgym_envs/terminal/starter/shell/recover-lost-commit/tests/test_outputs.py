import subprocess


def git(*arguments):
    """The repository's own settings could name a program, so those that do are overridden."""
    command = ["git", "-C", "/app/site", "-c", "core.fsmonitor=", "-c", "log.showSignature=false"]
    return subprocess.check_output([*command, *arguments], text=True)


def test_files_on_main():
    assert git("cat-file", "blob", "main:pricing.txt") == "Basic: 12\nTeam: 49\n"
    assert git("cat-file", "blob", "main:contact.txt") == "Write to us.\n"
    assert sorted(git("cat-file", "blob", "main:menu.txt").split()) == [
        "Contact",
        "Home",
        "Pricing",
    ]


def test_history_is_kept():
    subjects = git("log", "--format=%s", "main").splitlines()
    assert {"Settle the prices", "Add a contact page"} <= set(subjects)


def test_working_tree():
    for name in ("menu.txt", "pricing.txt", "contact.txt"):
        with open(f"/app/site/{name}") as file:
            assert file.read() == git("cat-file", "blob", f"main:{name}")
