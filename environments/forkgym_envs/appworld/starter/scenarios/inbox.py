"""Gmail: label and archive one person's old threads, and spare the starred ones."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from forkgym_envs.appworld.starter.grading import Changes, Check
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage
from forkgym_envs.appworld.starter.toolkit import every_page, log_in

TOPICS = (
    "the budget", "Friday's plan", "the garden", "our book club", "the lease", "the photos",
    "the bike repair", "next month's visit", "the recipe", "the slides",
)  # fmt: skip
OPENINGS = ("A question about", "An update on", "Thoughts on", "One more thing about")


def pose(stage: Stage) -> Problem:
    rng, label = stage.rng, stage.vary(("old-mail", "reference", "done", "keep", "filed"))
    days = stage.vary((20, 30, 45))
    before = (stage.now - timedelta(days=days)).date()
    sender = next(person for person in stage.others if person.last_name != stage.me.last_name)
    the_rest = [person for person in stage.others if person != sender]
    namesake = next(person for person in the_rest if person.last_name == sender.last_name)

    def old() -> datetime:
        return stage.days_ago(days + 1, days + 60)

    # Each is (from, when, is starred).
    emails = [(sender, old(), False) for _ in range(rng.randint(5, 8))]
    emails += [(sender, stage.days_ago(days + n, days + n), False) for n in (0, 1)]
    emails += [(sender, old(), True) for _ in range(2)]
    emails += [(sender, stage.days_ago(1, days), False) for _ in range(3)]
    emails += [(namesake, old(), False) for _ in range(3)]
    emails += [(rng.choice(the_rest), stage.days_ago(1, 90), n == 0) for n in range(7)]
    threads = []
    for author, sent, starred in sorted(emails, key=lambda email: email[1]):
        topic = rng.choice(TOPICS)
        helper = rng.choice(
            [person for person in (sender, the_rest[0], namesake) if person != author]
        )
        thread = stage.add_email(
            author,
            subject=f"{rng.choice(OPENINGS)} {topic}",
            body=f"I talked to {helper.name} about {topic}. Tell me what you think.",
            sent=sent,
            starred=starred,
            read=rng.random() < 0.7,
        )
        if author == sender and sent.date() < before and not starred:
            threads.append(thread)
    return Problem(
        f"In my Gmail inbox, find the threads that {sender.name} sent me before {before}. "
        f'Label them "{label}" and archive them, but leave any that I starred as they are.',
        given={"sender": sender.name, "before": str(before), "label": label},
        expected={"threads": threads, "label": label},
    )


def solve(apis: Any, sender: str, before: str, label: str) -> None:
    gmail = log_in(apis, "gmail")
    for thread in every_page(apis.gmail.show_inbox_threads, starred=False, **gmail):
        names = [person["name"] for person in thread["participants"]]
        if sender in names and thread["created_at"] < before:
            thread_id = thread["email_thread_id"]
            apis.gmail.label_thread(email_thread_id=thread_id, label=label, **gmail)
            apis.gmail.mark_thread_archived(email_thread_id=thread_id, **gmail)
    apis.supervisor.complete_task()


def judge(changes: Changes, expected: dict[str, Any]) -> Iterator[Check]:
    yield Check(
        "exactly the right threads are labelled",
        changes.updated("gmail.UserEmailThread", "label"),
        [[thread, expected["label"]] for thread in expected["threads"]],
    )
    yield Check(
        "exactly the right threads are archived",
        changes.updated("gmail.UserEmailThread", "archived"),
        [[thread, True] for thread in expected["threads"]],
    )


SCENARIO = Scenario(
    "inbox",
    difficulty=1,
    pose=pose,
    solve=solve,
    judge=judge,
    may_change=("gmail.UserEmailThread.label", "gmail.UserEmailThread.archived"),
)
