"""Phone and Venmo: approve, deny or leave payment requests by who sent them."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from forkgym_envs.appworld.starter.grading import Changes, Check
from forkgym_envs.appworld.starter.people import Person
from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import RELATIONSHIPS, Stage
from forkgym_envs.appworld.starter.toolkit import every_page, log_in

REASONS = ("Dinner", "Tickets", "Utilities", "Ride share", "Your half", "Flowers", "Board game")


def pose(stage: Stage) -> Problem:
    rng, me = stage.rng, stage.me
    relationship, limit = stage.vary(RELATIONSHIPS), stage.vary((30, 45, 60, 75))
    circles = stage.add_contacts()
    circle, strangers = circles[relationship], circles["stranger"]
    acquaintances = [person for person in stage.others if person not in circle + strangers]
    # Each is (from, amount, the column that says how it was already answered).
    asks: list[tuple[Person, float, str | None]] = [(rng.choice(circle), float(limit), None)]
    asks += [(rng.choice(circle), stage.dollars(5, limit), None) for _ in range(rng.randint(3, 5))]
    asks += [(rng.choice(circle), stage.dollars(limit, 150), None) for _ in range(3)]
    asks += [(rng.choice(acquaintances), stage.dollars(5, limit), None) for _ in range(7)]
    asks += [(rng.choice(strangers), stage.dollars(5, 150), None) for _ in range(rng.randint(3, 5))]
    for answered in ("approved_at", "denied_at"):
        asks += [(people[0], stage.dollars(5, limit), answered) for people in (circle, strangers)]
    approved, denied, payments = [], [], []
    for sender, amount, answered_by in stage.shuffled(asks):
        sent = stage.days_ago(2, 25)
        request = add(
            "venmo.PaymentRequest",
            sender_id=sender.id,
            receiver_id=me.id,
            amount=amount,
            description=rng.choice(REASONS),
            created_at=sent,
            updated_at=sent,
            **({answered_by: sent + timedelta(days=1)} if answered_by else {}),
        )
        if not answered_by and sender in strangers:
            denied.append(request)
        elif not answered_by and sender in circle and amount <= limit:
            approved.append(request)
            payments.append([sender.id, amount])
    balance = round(me.venmo_balance - sum(amount for _, amount in payments), 2)
    return Problem(
        f"Go through the pending payment requests that I have received on Venmo. Approve those of "
        f"${limit} or less from anyone whom my phone contacts list as a {relationship}, paying "
        "from my Venmo balance. Deny all those from people who are not in my phone contacts. "
        "Leave the rest pending.",
        given={"relationship": relationship, "limit": limit},
        expected={
            "approved": approved,
            "denied": denied,
            "payments": payments,
            "me": me.id,
            "balance": balance,
        },
    )


def solve(apis: Any, relationship: str, limit: int) -> None:
    phone, venmo = log_in(apis, "phone"), log_in(apis, "venmo")
    contacts = {c["email"]: c for c in every_page(apis.phone.search_contacts, **phone)}
    for request in every_page(apis.venmo.show_received_payment_requests, status="pending", **venmo):
        contact = contacts.get(request["sender"]["email"])
        request_id = request["payment_request_id"]
        if contact is None:
            apis.venmo.deny_payment_request(payment_request_id=request_id, **venmo)
        elif relationship in contact["relationships"] and request["amount"] <= limit:
            apis.venmo.approve_payment_request(payment_request_id=request_id, **venmo)
    apis.supervisor.complete_task()


def judge(changes: Changes, expected: dict[str, Any]) -> Iterator[Check]:
    for verdict in ("approved", "denied"):
        yield Check(
            f"exactly the right requests are {verdict}",
            [request for request, _ in changes.updated("venmo.PaymentRequest", f"{verdict}_at")],
            expected[verdict],
        )
    balances = changes.updated("venmo.User", "venmo_balance")
    yield Check(
        "just those requests are paid, from my balance",
        changes.added("venmo.Transaction", "receiver_id", "amount")
        + [balance for user, balance in balances if user == expected["me"]],
        [*expected["payments"], expected["balance"]],
    )


SCENARIO = Scenario(
    "requests",
    difficulty=2,
    pose=pose,
    solve=solve,
    judge=judge,
    may_change=(
        "venmo.PaymentRequest.approved_at",
        "venmo.PaymentRequest.denied_at",
        "venmo.User.venmo_balance",
        "+venmo.Transaction",
        "+venmo.Notification",
    ),
)
