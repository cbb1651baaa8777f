"""Splitwise and Venmo: ask for what the members of one group still owe."""

from collections.abc import Iterator
from typing import Any

from forkgym_envs.appworld.starter.grading import Changes, Check
from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage
from forkgym_envs.appworld.starter.toolkit import every_page, log_in

GROUPS = ("Lake Cabin", "Ski Week", "Supper Club", "Coast Drive", "Festival Crew")


def pose(stage: Stage) -> Problem:
    rng, me, name = stage.rng, stage.me, stage.vary(GROUPS)
    note = f"{name} balance"
    guests = stage.others[: rng.randint(6, 7)]
    creditor, settled, asked, part_paid, declined = guests[:5]
    group = stage.add_group(name, [me, *guests])
    owed: dict[int, float] = dict.fromkeys((guest.id for guest in guests), 0.0)

    def quarters(least: int, most: int) -> float:
        # Splitwise adds floats without rounding. Quarters are exact, so a settled debt shows as 0.
        return rng.randint(least * 4, most * 4) / 4

    for description, debtors in (("Lodging", guests), ("Fuel", rng.sample(guests, 3))):
        share = quarters(50, 90)
        stage.add_expense(group, description, me, [me, *debtors], share)
        for debtor in debtors:
            owed[debtor.id] += share
    for payer, description in zip(rng.sample(guests, 3), ("Snacks", "Tolls", "Ice"), strict=True):
        share = quarters(3, 15)
        stage.add_expense(group, description, payer, [me, payer], share)
        owed[payer.id] -= share
    share = quarters(200, 250)
    stage.add_expense(group, "Van hire", creditor, [me, creditor], share)
    owed[creditor.id] -= share
    for payer, amount in ((settled, owed[settled.id]), (part_paid, quarters(5, 25))):
        add(
            "splitwise.Payment",
            group_id=group,
            user_id=payer.id,
            payer_id=payer.id,
            receiver_id=me.id,
            amount=amount,
            description="Paid in cash",
            created_at=stage.days_ago(2, 2),
        )
        owed[payer.id] -= amount
    # Neither a deleted expense nor another group's counts.
    stage.add_expense(group, "Deposit", me, guests[3:], quarters(10, 30), deleted=True)
    regulars = [me, *guests[3:], stage.others[-1]]
    stage.add_expense(stage.add_group("Quiz Night", regulars), "Pizza", me, regulars, 12.5)

    yesterday = stage.days_ago(1, 1)
    earlier = [(asked, note, None), (declined, note, yesterday), (part_paid, "Cinema", None)]
    for guest, description, denied in stage.shuffled(earlier):
        add(
            "venmo.PaymentRequest",
            sender_id=me.id,
            receiver_id=guest.id,
            amount=owed[guest.id] if description == note else quarters(8, 20),
            description=description,
            created_at=yesterday,
            updated_at=yesterday,
            denied_at=denied,
        )
    debts = [[me.id, guest, debt] for guest, debt in owed.items() if debt > 0 and guest != asked.id]
    return Problem(
        f"Send a Venmo payment request to everyone who still owes me money in my Splitwise group "
        f'"{name}", for what they owe me in that group, with the description "{note}". Skip anyone '
        "who already has a pending request from me with that description.",
        given={"name": name, "note": note},
        expected={"requests": [[*debt, note] for debt in debts]},
    )


def solve(apis: Any, name: str, note: str) -> None:
    splitwise, venmo = log_in(apis, "splitwise"), log_in(apis, "venmo")
    groups = every_page(apis.splitwise.show_groups, **splitwise)
    (balance,) = apis.splitwise.show_group_balance(
        group_id=next(group["group_id"] for group in groups if group["name"] == name),
        email=apis.supervisor.show_profile()["email"],
        **splitwise,
    )
    pending = every_page(apis.venmo.show_sent_payment_requests, status="pending", **venmo)
    asked = {request["receiver"]["email"] for request in pending if request["description"] == note}
    for debt in balance["targets_owe_to_source"]["breakdown"]:
        if debt["email"] not in asked:
            apis.venmo.create_payment_request(
                user_email=debt["email"], amount=debt["amount"], description=note, **venmo
            )
    apis.supervisor.complete_task()


def judge(changes: Changes, expected: dict[str, Any]) -> Iterator[Check]:
    sent = changes.added(
        "venmo.PaymentRequest", "sender_id", "receiver_id", "amount", "description"
    )
    yield Check(
        "exactly the right people are asked, once each",
        [request[:2] for request in sent],
        [request[:2] for request in expected["requests"]],
    )
    yield Check("the amounts and descriptions are right", sent, expected["requests"])
    debtors = [request[1] for request in expected["requests"]]
    notified = changes.added("venmo.Notification", "user_id")
    yield Check("nobody else is bothered", [u for (u,) in notified if u not in debtors], [])


SCENARIO = Scenario(
    "debts",
    difficulty=3,
    pose=pose,
    solve=solve,
    judge=judge,
    may_change=("+venmo.PaymentRequest", "+venmo.Notification"),
)
