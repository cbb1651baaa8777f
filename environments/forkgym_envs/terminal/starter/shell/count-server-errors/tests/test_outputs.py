from pathlib import Path


def test_the_three_clients():
    lines = Path("/app/top.txt").read_text().strip().splitlines()
    assert [line.split() for line in lines] == [
        ["10.0.0.3", "53"],
        ["10.0.0.4", "50"],
        ["10.0.0.2", "45"],
    ]
