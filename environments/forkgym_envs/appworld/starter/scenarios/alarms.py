"""Phone: bring forward the alarms that ring on one day of the week."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from forkgym_envs.appworld.starter.grading import Changes, Check
from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage
from forkgym_envs.appworld.starter.toolkit import every_page, log_in

DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
LABELS = (
    "Wake up", "Vitamins", "Walk the dog", "Leave for the train", "Stretch", "Water the plants",
    "Call home", "Piano practice", "Take out the bins", "Swim", "Start dinner", "Language lesson",
    "Feed the cat", "Team check-in", "Laundry", "Read", "Pack lunch", "Back up laptop",
    "Evening walk", "Journal", "Choir", "Wind down", "Bake bread", "Check the post",
)  # fmt: skip


def pose(stage: Stage) -> Problem:
    rng, day, minutes = stage.rng, stage.vary(DAYS), stage.vary((20, 25, 35, 40, 45, 50))
    other_days = [other for other in DAYS if other != day]
    # Each is (repeats on the day, is switched on).
    kinds = [(True, True)] * rng.randint(4, 7) + [(True, False)] * 3
    kinds += [(False, True)] * 10 + [(False, False)] * 4
    times = []
    for (on_day, enabled), label in zip(
        stage.shuffled(kinds), stage.shuffled(LABELS), strict=False
    ):
        days = rng.sample(other_days, rng.randint(0, 3)) + [day] * on_day
        rings = stage.now.replace(hour=rng.randint(5, 22), minute=rng.randrange(0, 60, 5))
        alarm = add(
            "phone.Alarm",
            user_id=stage.me.id,
            time=f"{rings:%H:%M}",
            repeat_days=sorted(days, key=DAYS.index),
            label=label,
            enabled=enabled,
            snooze_minutes=rng.choice((0, 5, 10)),
            vibration=rng.random() < 0.5,
            created_at=stage.days_ago(5, 200),
        )
        if on_day and enabled:
            times.append([alarm, f"{rings - timedelta(minutes=minutes):%H:%M}"])
    return Problem(
        f"Take each alarm on my phone that is switched on and has {day.title()} among its repeat "
        f"days, and set its time {minutes} minutes earlier. Change nothing else about my alarms.",
        given={"day": day, "minutes": minutes},
        expected={"times": times},
    )


def solve(apis: Any, day: str, minutes: int) -> None:
    phone = log_in(apis, "phone")
    for alarm in every_page(apis.phone.show_alarms, **phone):
        if alarm["enabled"] and day in alarm["repeat_days"]:
            hour, minute = map(int, alarm["time"].split(":"))
            hour, minute = divmod(hour * 60 + minute - minutes, 60)
            time = f"{hour:02}:{minute:02}"
            apis.phone.update_alarm(alarm_id=alarm["alarm_id"], time=time, **phone)
    apis.supervisor.complete_task()


def judge(changes: Changes, expected: dict[str, Any]) -> Iterator[Check]:
    times = changes.updated("phone.Alarm", "time")
    yield Check(
        "exactly the right alarms are moved",
        [alarm for alarm, _ in times],
        [alarm for alarm, _ in expected["times"]],
    )
    yield Check("they ring at the right times", times, expected["times"])


SCENARIO = Scenario(
    "alarms", difficulty=1, pose=pose, solve=solve, judge=judge, may_change=("phone.Alarm.time",)
)
