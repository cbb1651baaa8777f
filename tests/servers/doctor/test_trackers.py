import sys

from tests.servers.doctor.test_model import START
from tests.servers.trackers.test_tracking import board  # noqa: F401


async def test_a_missing_library_fails_the_service(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    report = await doctor("data service", no_model=True, tracker=["mlflow=sqlite:///x.db"])
    report.assert_says("service", "FAIL", "pip install '.[mlflow]'")


async def test_a_tracker_gets_none_of_the_trial_runs(doctor, engine, board):  # noqa: F811
    report = await doctor(
        START + "data service rollout", model_url=engine.url, tracker=["wandb=sums"]
    )
    report.assert_says("rollout counter", "ok")
    assert not list(board.folder.iterdir())
