import pytest
from tests.servers.doctor.test_model import START


@pytest.mark.parametrize(
    "settings",
    [
        {"mask_truncated": True},
        {"start_from": "successes", "success_runs": ["an-earlier-run"]},
        {"start_from": "reference", "curriculum": True, "group_size": 4, "length_penalty": 0.1},
    ],
    ids=lambda settings: list(settings)[-1],
)
async def test_a_training_runs_settings_do_not_fail_the_short_rollouts(doctor, engine, settings):
    report = await doctor(START + "data service rollout", model_url=engine.url, **settings)
    report.assert_says("rollout counter", "ok")
