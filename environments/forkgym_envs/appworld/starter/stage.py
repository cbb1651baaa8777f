"""The setting of one task, and the rows that several scenarios add to it."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from random import Random
from typing import Any, TypeVar

from forkgym_envs.appworld.starter.base import Base
from forkgym_envs.appworld.starter.people import Person
from forkgym_envs.appworld.starter.rows import add

T = TypeVar("T")

VARIANTS = (1, 2, 3)
RELATIONSHIPS = ("friend", "coworker", "roommate")


class Stage:
    """Who the supervisor is, what time it is, and the dice for everything else.

    The dice depend only on the seed and the task, so a new scenario leaves the others as they are.
    """

    def __init__(self, base: Base, seed: int, scenario: str, variant: int) -> None:
        self.base = base
        self.rng = Random(f"{seed}/{scenario}/{variant}")
        self._variant = variant
        self._scenario_rng = Random(f"{seed}/{scenario}")
        self.me = self.vary(base.people)
        self.others = self.shuffled([person for person in base.people if person != self.me])
        self.now = datetime(2024, 5, 1, 12) + timedelta(days=self.rng.randrange(200))

    def vary(self, options: Sequence[T]) -> T:
        """Pick an option that the other variants, making the same calls, do not get."""
        return self._scenario_rng.sample(options, len(VARIANTS))[VARIANTS.index(self._variant)]

    def shuffled(self, items: Sequence[T]) -> list[T]:
        """Rows go in shuffled, or their ids would tell the wanted ones from the rest."""
        return self.rng.sample(items, len(items))

    def days_ago(self, least: int, most: int) -> datetime:
        """A moment in the daytime, between so many calendar days before today."""
        day = self.now - timedelta(days=self.rng.randint(least, most))
        return day.replace(hour=self.rng.randint(7, 21), minute=self.rng.randrange(60))

    def dollars(self, least: int, most: int) -> float:
        """An amount with cents, strictly between two whole amounts."""
        return self.rng.randrange(least * 100 + 1, most * 100) / 100

    def add_contacts(self) -> dict[str, list[Person]]:
        """Put four people of each relationship in my phone. Everyone else is a `"stranger"`."""
        circles = {
            relationship: self.others[4 * index : 4 * index + 4]
            for index, relationship in enumerate(RELATIONSHIPS)
        }
        contacts = [(person, name) for name, people in circles.items() for person in people]
        for person, relationship in self.shuffled(contacts):
            add(
                "phone.Contact",
                user_id=self.me.id,
                relationships=[relationship],
                birthday=person.birthday,
                created_at=self.days_ago(200, 400),
                **person.identity,
            )
        return {**circles, "stranger": self.others[len(contacts) :]}

    def add_email(
        self, sender: Person, subject: str, body: str, sent: datetime, **flags: Any
    ) -> int:
        """Put a thread of one email in my inbox, and return the thread's id."""
        email = add(
            "gmail.Email",
            sender_id=sender.id,
            recipient_ids=[self.me.id],
            subject=subject,
            body=f"Hi {self.me.first_name},\n\n{body}\n\n{sender.first_name}",
            created_at=sent,
        )
        thread = {"email_ids": [email], "created_at": sent, "updated_at": sent}
        return add(
            "gmail.UserEmailThread",
            global_email_thread_id=add("gmail.GlobalEmailThread", **thread),
            user_id=self.me.id,
            incoming=True,
            outgoing=False,
            **thread,
            **flags,
        )

    def add_group(self, name: str, members: Sequence[Person]) -> int:
        """Create a Splitwise group of mine."""
        created = self.days_ago(90, 120)
        group = add("splitwise.Group", user_id=self.me.id, name=name, created_at=created)
        for member in self.shuffled(members):
            add("splitwise.GroupMember", group_id=group, user_id=member.id, joined_at=created)
        return group

    def add_expense(
        self,
        group: int,
        description: str,
        payer: Person,
        debtors: Sequence[Person],
        share: float,
        deleted: bool = False,
    ) -> None:
        """Record a Splitwise expense of which each debtor owes `share`."""
        created = self.days_ago(3, 9)
        expense = add(
            "splitwise.Expense",
            user_id=payer.id,
            payer_id=payer.id,
            group_id=group,
            debtor_ids=[debtor.id for debtor in debtors],
            description=description,
            amount=share * len(debtors),
            deleted=deleted,
            created_at=created,
        )
        for debtor in debtors:
            add(
                "splitwise.ExpenseShare",
                expense_id=expense,
                debtor_id=debtor.id,
                share_amount=share,
                created_at=created,
            )
