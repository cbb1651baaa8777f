import uuid


def test_default_region(run):
    done = run("env", "HOME=/nonexistent", "bash", "-lc", "command -v acme; acme")
    assert done.stdout.splitlines()[-2:] == ["/opt/acme/bin/acme", "acme in north"]


def test_own_region_is_kept(run):
    region = uuid.uuid4()
    done = run("env", "HOME=/nonexistent", f"ACME_REGION={region}", "bash", "-lc", "acme")
    assert done.stdout.splitlines()[-1] == f"acme in {region}"
