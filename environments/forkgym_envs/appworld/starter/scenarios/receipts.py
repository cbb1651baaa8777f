"""Gmail and Splitwise: record the costs that a group's members mailed in."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from forkgym_envs.appworld.starter.grading import Changes, Check
from forkgym_envs.appworld.starter.people import Person
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage
from forkgym_envs.appworld.starter.toolkit import every_page, log_in

GROUPS = ("Allotment", "Band Van", "Beach House", "Film Shoot", "Street Party")
ITEMS = (
    "Folding chairs", "Extension cable", "Firewood", "Cleaning supplies", "Tarpaulin", "Groceries",
    "Parking permit", "First aid kit", "Lanterns", "Cool box", "Spare keys", "Drinks",
)  # fmt: skip
BODIES = (
    "I paid {} for this. Could you put it on Splitwise?",
    "That came to {}, all on my card.",
    "For the books: {}, paid by me.",
)


def pose(stage: Stage) -> Problem:
    rng, name = stage.rng, stage.vary(GROUPS)
    payers = stage.others[: stage.vary((2, 3, 4))]
    members = [stage.me, *payers]
    other_name = rng.choice([other for other in GROUPS if other != name])
    group = stage.add_group(name, members)
    stage.add_group(other_name, [stage.me, payers[0], stage.others[-1]])
    items = stage.shuffled(ITEMS)
    # Each is (when, from, subject, body).
    emails: list[tuple[datetime, Person, str, str]] = []

    def mail(payer: Person, subject: str, share: float, when: datetime, preface: str = "") -> None:
        body = rng.choice(BODIES).format(f"${share * len(members):.2f}")
        emails.append((when, payer, subject, preface + body))

    expenses, shares = [], []
    for fate in ["recorded"] * 2 + ["corrected"] + ["plain"] * rng.randint(2, 4):
        payer, item, share = rng.choice(payers), items.pop(), stage.dollars(4, 40)
        mail(payer, f"{name}: {item}", share, stage.days_ago(10, 30))
        if fate == "recorded":
            stage.add_expense(group, item, payer, members, share)
            continue
        if fate == "corrected":
            share = round(share + stage.dollars(1, 6), 2)
            mail(payer, f"{name}: {item}", share, stage.days_ago(1, 9), "I misread the till slip. ")
        expenses.append([group, item, payer.id, round(share * len(members), 2)])
        shares += [[item, member.id, share] for member in members]
    for item in items[:3]:
        mail(payers[0], f"{other_name}: {item}", stage.dollars(4, 40), stage.days_ago(1, 30))
    for item in items[3:]:
        idea = f"Nothing bought yet, but {item.lower()} would cost about ${rng.randint(15, 80)}."
        emails.append((stage.days_ago(1, 30), rng.choice(payers), f"An idea for {name}", idea))
    for sent, sender, subject, body in sorted(emails, key=lambda email: email[0]):
        stage.add_email(sender, subject, body, sent, read=rng.random() < 0.5)
    return Problem(
        f'Members of my Splitwise group "{name}" have told me on Gmail what they paid, under '
        f'subjects of the form "{name}: <item>". Record each item that the group does not have yet '
        "as an expense there, with <item> as its description, paid by the sender and split equally "
        "among all members. Where an item was mailed twice, the later amount is the right one.",
        given={"name": name},
        expected={"expenses": expenses, "shares": shares},
    )


def solve(apis: Any, name: str) -> None:
    gmail, splitwise = log_in(apis, "gmail"), log_in(apis, "splitwise")
    groups = every_page(apis.splitwise.show_groups, **splitwise)
    group = next(group for group in groups if group["name"] == name)
    in_group = {"group_id": group["group_id"], **splitwise}
    expenses = every_page(apis.splitwise.show_group_expenses, **in_group)
    recorded = {expense["description"] for expense in expenses}
    for thread in every_page(apis.gmail.show_inbox_threads, sort_by="-created_at", **gmail):
        prefix, _, item = thread["subject"].partition(": ")
        if prefix == name and item not in recorded:
            email = apis.gmail.show_email(email_id=thread["email_ids"][0], **gmail)
            apis.splitwise.record_expense(
                description=item,
                paid_amount=float(re.findall(r"\$(\d+\.\d\d)", email["body"])[0]),
                payer_email=email["sender"]["email"],
                debtor_emails=[member["email"] for member in group["members"]],
                **in_group,
            )
            recorded.add(item)
    apis.supervisor.complete_task()


def judge(changes: Changes, expected: dict[str, Any]) -> Iterator[Check]:
    yield Check(
        "exactly the missing items are recorded, with their payers and amounts",
        changes.added("splitwise.Expense", "group_id", "description", "payer_id", "amount"),
        expected["expenses"],
    )
    items = {row[0]: row[1] for row in changes.added("splitwise.Expense", "id", "description")}
    shares = changes.added("splitwise.ExpenseShare", "expense_id", "debtor_id", "share_amount")
    yield Check(
        "each is split equally among all members",
        [[items.get(expense), debtor, share] for expense, debtor, share in shares],
        expected["shares"],
    )


SCENARIO = Scenario(
    "receipts",
    difficulty=3,
    pose=pose,
    solve=solve,
    judge=judge,
    may_change=("+splitwise.Expense", "+splitwise.ExpenseShare", "+splitwise.Notification"),
)
