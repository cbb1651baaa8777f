"""Phone and Venmo: how much went to one circle of contacts in one month."""

from datetime import datetime, timedelta
from typing import Any

from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import RELATIONSHIPS, Stage
from forkgym_envs.appworld.starter.toolkit import every_page, log_in

REASONS = ("Lunch", "Taxi home", "Groceries", "Concert", "Coffee", "Birthday gift", "Parking")


def pose(stage: Stage) -> Problem:
    rng, me = stage.rng, stage.me
    relationship = stage.vary(RELATIONSHIPS)
    circle = stage.add_contacts()[relationship]
    outsiders = [person for person in stage.others if person not in circle]
    month = stage.now.replace(month=stage.now.month - stage.vary((1, 2, 3)), day=1)
    next_month = month.replace(month=month.month + 1)
    day = timedelta(days=1)

    def during() -> datetime:
        return month + rng.randrange(28) * day

    # Each is (sender, receiver, when).
    payments = [(me, rng.choice(circle), during()) for _ in range(rng.randint(5, 8))]
    edges = (month - day, month, next_month - day, next_month)
    payments += [(me, rng.choice(circle), when) for when in edges]
    payments += [(rng.choice(circle), me, during()) for _ in range(4)]
    payments += [(me, rng.choice(outsiders), during()) for _ in range(10)]
    payments += [(me, rng.choice(stage.others), stage.days_ago(1, 150)) for _ in range(8)]
    total = 0.0
    for sender, receiver, when in sorted(payments, key=lambda payment: payment[2]):
        amount = stage.dollars(4, 90)
        add(
            "venmo.Transaction",
            sender_id=sender.id,
            receiver_id=receiver.id,
            amount=amount,
            description=rng.choice(REASONS),
            created_at=when,
            updated_at=when,
        )
        if receiver in circle and when.month == month.month:
            total += amount
    return Problem(
        f"How many dollars did I send on Venmo in {month:%B %Y} to the people whom my phone "
        f"contacts list as a {relationship}? Do not subtract what they sent me. "
        "Answer with just the number.",
        given={"relationship": relationship, "month": f"{month:%Y-%m}"},
        answer=round(total, 2),
    )


def solve(apis: Any, relationship: str, month: str) -> None:
    phone, venmo = log_in(apis, "phone"), log_in(apis, "venmo")
    contacts = every_page(apis.phone.search_contacts, relationship=relationship, **phone)
    circle = {contact["email"] for contact in contacts}
    total = sum(
        payment["amount"]
        for payment in every_page(apis.venmo.show_transactions, direction="sent", **venmo)
        if payment["receiver"]["email"] in circle and payment["created_at"].startswith(month)
    )
    apis.supervisor.complete_task(answer=round(total, 2))


SCENARIO = Scenario("spending", difficulty=2, pose=pose, solve=solve)
