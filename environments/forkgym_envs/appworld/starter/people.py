"""The people who live in every task, with an account on each app."""

import string
from dataclasses import dataclass
from datetime import date, timedelta
from random import Random
from typing import Any

from forkgym_envs.appworld.starter.rows import add

APPS = (
    "amazon", "file_system", "gmail", "phone", "simple_note",
    "splitwise", "spotify", "todoist", "venmo",
)  # fmt: skip

# AppWorld wants first names to be unique. Last names repeat, so that half a name can mislead.
FIRST_NAMES = {
    "female": ("Amara", "Bettina", "Chiara", "Dalia", "Freya", "Hana", "Ines", "Leila", "Noor"),
    "male": ("Anselm", "Bashir", "Dario", "Emeka", "Goran", "Ilya", "Kenji", "Mateo", "Tobias"),
}
LAST_NAMES = ("Okafor", "Lindqvist", "Marchetti", "Haddad", "Novak", "Takeda")
STREETS = ("Alder Row", "Quarry Lane", "Tannery Street", "Heron Way", "Foundry Road")
CARD_NAMES = ("Visa", "MasterCard", "Discover", "Chase")


@dataclass(frozen=True)
class Person:
    """Someone whose `id` is their user id in every app. The dicts hold AppWorld's columns."""

    id: int
    first_name: str
    last_name: str
    sex: str
    birthday: str
    phone_number: str
    venmo_balance: float
    passwords: dict[str, str]
    addresses: list[dict[str, Any]]
    cards: list[dict[str, Any]]

    @property
    def name(self) -> str:
        return f"{self.first_name} {self.last_name}"

    @property
    def email(self) -> str:
        return f"{self.first_name}.{self.last_name}@example.com".lower()

    @property
    def home(self) -> str:
        return f"/home/{self.first_name.lower()}/"

    @property
    def identity(self) -> dict[str, str]:
        """The columns by which AppWorld recognises a person."""
        return {
            "first_name": self.first_name,
            "last_name": self.last_name,
            "email": self.email,
            "phone_number": self.phone_number,
        }


def add_people(rng: Random) -> list[Person]:
    """Invent everyone and open their accounts. No other user may be added before them."""
    names = [(name, sex) for sex, names in FIRST_NAMES.items() for name in names]
    rng.shuffle(names)
    people = [_invent(rng, index + 1, name, sex) for index, (name, sex) in enumerate(names)]
    for person in people:
        _open_accounts(person)
        _furnish_accounts(person)
    return people


def _invent(rng: Random, user_id: int, first_name: str, sex: str) -> Person:
    last_name = LAST_NAMES[user_id % len(LAST_NAMES)]
    return Person(
        id=user_id,
        first_name=first_name,
        last_name=last_name,
        sex=sex,
        birthday=str(date(1970, 1, 1) + timedelta(days=rng.randrange(11_000))),
        phone_number=f"555{rng.randrange(10**5):05}{user_id:02}",
        venmo_balance=float(rng.randrange(1500, 3000)),
        passwords={app: "".join(rng.choices(string.ascii_letters, k=9)) for app in APPS},
        addresses=[
            {
                "name": name,
                "street_address": f"{rng.randrange(1, 900)} {street}",
                "city": "Port Ellery",
                "state": "Oregon",
                "country": "United States",
                "zip_code": rng.randrange(97_000, 98_000),
            }
            for name, street in zip(("Home", "Work"), rng.sample(STREETS, 2), strict=True)
        ],
        cards=[
            {
                "owner_name": f"{first_name} {last_name}",
                "card_name": name,
                "card_number": rng.randrange(10**15, 9 * 10**15),
                "expiry_year": rng.randrange(2027, 2031),
                "expiry_month": rng.randrange(1, 13),
                "cvv_number": rng.randrange(100, 1000),
            }
            for name in rng.sample(CARD_NAMES, 2)
        ],
    )


def _open_accounts(person: Person) -> None:
    add("admin.MainUser", **person.identity, birthday=person.birthday, sex=person.sex)
    by_email = {"email": person.email, "verified": True}
    particular: dict[str, dict[str, Any]] = {
        "phone": {"phone_number": person.phone_number},
        "gmail": {"email": person.email},
        "venmo": {**by_email, "venmo_balance": person.venmo_balance},
    }
    for app, password in person.passwords.items():
        add(
            f"{app}.User",
            first_name=person.first_name,
            last_name=person.last_name,
            password=password,
            **particular.get(app, by_email),
        )


def _furnish_accounts(person: Person) -> None:
    """Add what the apps take for granted: a home folder, an inbox, a player, a way to pay."""
    for path in ("/", "/home/", person.home):
        add("file_system.Directory", user_id=person.id, path=path)
    inbox = add("todoist.Project", user_id=person.id, name="Inbox", is_inbox=True)
    add("todoist.ProjectCollaboratorLink", user_id=person.id, project_id=inbox)
    add("spotify.MusicPlayer", user_id=person.id)
    for address in person.addresses:
        add("amazon.Address", user_id=person.id, **address)
    for card in person.cards:
        add("admin.PaymentCard", main_user_id=person.id, balance=5000.0, **card)
        add("amazon.PaymentCard", user_id=person.id, **card)
