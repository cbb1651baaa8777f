"""Amazon: order part of a wish list, past a cart that is not empty."""

from collections.abc import Iterator
from typing import Any

from forkgym_envs.appworld.starter.catalog import Product
from forkgym_envs.appworld.starter.grading import Changes, Check
from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage
from forkgym_envs.appworld.starter.toolkit import log_in


def pose(stage: Stage) -> Problem:
    rng, me = stage.rng, stage.me
    limit, stars = stage.vary((40, 50, 60)), stage.vary((3.9, 4.1, 4.3))
    address, card = rng.choice(me.addresses), rng.choice(me.cards)

    def draw(count: int, cheap: bool, good: bool) -> list[Product]:
        items = stage.base.products
        fitting = [i for i in items if (i.price < limit, i.rating >= stars) == (cheap, good)]
        return rng.sample(fitting, count)

    in_cart, *wanted = draw(rng.randint(4, 6), cheap=True, good=True)
    unwanted = draw(4, cheap=True, good=False) + draw(4, cheap=False, good=True)
    add("amazon.CartEntry", user_id=me.id, product_id=in_cart.id)
    items = []
    for item in stage.shuffled(wanted + unwanted):
        quantity = rng.randint(1, 3)
        add("amazon.WishListEntry", user_id=me.id, product_id=item.id, quantity=quantity)
        if item in wanted:
            items.append([item.id, quantity, 0])
    return Problem(
        f"Place one Amazon order for everything on my wish list that costs under ${limit} a piece "
        f"and has a product rating of {stars} or more, in the quantities on the list, and take "
        f"those products off the list. Send it to my {address['name']} address and pay with my "
        f"{card['card_name']} card. I no longer want what is in my cart now, so discard that.",
        given={"limit": limit, "stars": stars, "place": address["name"], "card": card["card_name"]},
        expected={
            "items": items,
            "me": me.id,
            "street": address["street_address"],
            "digits": str(card["card_number"])[-4:],
        },
    )


def solve(apis: Any, limit: int, stars: float, place: str, card: str) -> None:
    amazon = log_in(apis, "amazon")
    apis.amazon.clear_cart(**amazon)
    for entry in apis.amazon.show_wish_list(**amazon):
        item = apis.amazon.show_product(product_id=entry["product_id"])
        if item["price"] < limit and item["rating"] >= stars:
            apis.amazon.move_product_from_wish_list_to_cart(
                product_id=entry["product_id"], quantity=entry["quantity"], **amazon
            )
    places = {found["name"]: found for found in apis.amazon.show_addresses(**amazon)}
    cards = {found["card_name"]: found for found in apis.amazon.show_payment_cards(**amazon)}
    apis.amazon.place_order(
        address_id=places[place]["address_id"],
        payment_card_id=cards[card]["payment_card_id"],
        **amazon,
    )
    apis.supervisor.complete_task()


def judge(changes: Changes, expected: dict[str, Any]) -> Iterator[Check]:
    orders = changes.added("amazon.Order", "user_id", "address_text", "payment_card_digits")
    yield Check(
        "one order goes to the right address, on the right card",
        [[user, expected["street"] in address, digits] for user, address, digits in orders],
        [[expected["me"], True, expected["digits"]]],
    )
    yield Check(
        "exactly the right products are ordered, in the right quantities",
        changes.added("amazon.OrderItem", "product_id", "ordered_quantity", "gift_wrap_quantity"),
        expected["items"],
    )
    yield Check(
        "exactly those products leave the wish list",
        changes.removed("amazon.WishListEntry", "product_id"),
        [item[:1] for item in expected["items"]],
    )
    # Amazon confirms an order by mail, with a receipt that it first saves among its own files.
    authors = changes.added("gmail.Email", "sender_id")
    authors += changes.added("file_system.File", "user_id")
    authors += changes.added("file_system.Directory", "user_id")
    yield Check(
        "I send no mail and get no new files", [a for (a,) in authors if a == expected["me"]], []
    )


SCENARIO = Scenario(
    "wishlist",
    difficulty=2,
    pose=pose,
    solve=solve,
    judge=judge,
    may_change=(
        "+amazon.Order",
        "+amazon.OrderItem",
        "-amazon.CartEntry",
        "-amazon.WishListEntry",
        "amazon.Product.inventory_quantity",
        "+gmail.Email",
        "+gmail.Attachment",
        "+gmail.GlobalEmailThread",
        "+gmail.UserEmailThread",
        "+file_system.File",
        "+file_system.Directory",
    ),
)
