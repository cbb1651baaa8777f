from pathlib import Path

MODES = {
    0o755: [".", "bin", "static files", "bin/start", ".hook"],
    0o644: ["bin/functions.sh", "static files/read me.txt"],
    0o700: ["secrets", "secrets/old"],
    0o600: ["secrets/api.key", "secrets/old/rotate.sh"],
    0o666: ["../shared.log"],
}


def test_modes():
    for mode, names in MODES.items():
        for name in names:
            assert Path("/app/deploy", name).stat().st_mode & 0o7777 == mode, name


def test_content_is_kept():
    assert Path("/app/deploy/secrets/api.key").read_text() == "not a real key\n"
    assert Path("/app/deploy/log").is_symlink()
