"""Amazon: what one type of product has cost, at past prices and after returns."""

from datetime import datetime, timedelta
from typing import Any

from forkgym_envs.appworld.starter.catalog import PRODUCT_TYPES, Product
from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage
from forkgym_envs.appworld.starter.toolkit import every_page, log_in


def pose(stage: Stage) -> Problem:
    rng, kind = stage.rng, stage.vary(PRODUCT_TYPES)
    days = stage.vary((60, 90, 120))
    since = (stage.now - timedelta(days=days)).date()
    of_kind = [item for item in stage.base.products if item.type == kind]
    the_rest = [item for item in stage.base.products if item.type != kind]
    # Each is (when, which product, how many units went back).
    orders = [(stage.days_ago(12, days), rng.choice(of_kind), back) for back in (0, 0, 0, 1, 1)]
    orders.append((stage.days_ago(days, days), rng.choice(of_kind), 0))
    orders += [(stage.days_ago(days + 1, days + n), rng.choice(of_kind), 0) for n in (1, 30, 90)]
    orders += [(stage.days_ago(12, 200), rng.choice(the_rest), 0) for _ in range(13)]
    total = 0.0
    for placed, item, returned in sorted(orders, key=lambda order: order[0]):
        price, units = round(item.price * rng.uniform(0.8, 1.2), 2), rng.randint(1, 4)
        lines = [(item, price, units, returned)]
        extra = rng.choice(the_rest)
        if extra != item and rng.random() < 0.4:
            lines.append((extra, extra.price, 1, 0))
        add_order(stage, placed, stage.shuffled(lines))
        if item.type == kind and placed.date() >= since:
            total += price * (units - returned)
    return Problem(
        f'How many dollars have I spent on Amazon products of the type "{kind}" in orders placed '
        f"on or after {since}? Use the prices I was charged, and leave out tax, fees and any "
        "units that I returned. Answer with just the number.",
        given={"kind": kind, "since": str(since)},
        answer=round(total, 2),
    )


def add_order(stage: Stage, placed: datetime, lines: list[tuple[Product, float, int, int]]) -> None:
    me = stage.me
    order = add(
        "amazon.Order",
        user_id=me.id,
        address_text=me.addresses[0]["street_address"],
        payment_card_digits=str(me.cards[0]["card_number"])[-4:],
        tax=sum(price * units for _, price, units, _ in lines) / 10,
        delivery_fee=5.0,
        created_at=placed,
    )
    for item, price, units, returned in lines:
        arrived = placed + timedelta(days=3)
        add(
            "amazon.OrderItem",
            order_id=order,
            product_id=item.id,
            price=price,
            ordered_quantity=units,
            returned_quantity=returned,
            gift_wrap_quantity=0,
            expected_delivery_at=arrived,
            delivered_at=arrived,
        )
        if returned:
            add(
                "amazon.ProductReturn",
                user_id=me.id,
                order_id=order,
                product_id=item.id,
                deliverer_id=1,
                quantity=returned,
                initiated_at=arrived + timedelta(days=1),
                returned_at=arrived + timedelta(days=4),
                confirmation_code=stage.rng.randbytes(5).hex(),
            )


def solve(apis: Any, kind: str, since: str) -> None:
    products = every_page(apis.amazon.search_products, product_type=kind)
    of_kind = {found["product_id"] for found in products}
    total = sum(
        item["price"] * (item["ordered_quantity"] - item["returned_quantity"])
        for order in every_page(apis.amazon.show_orders, **log_in(apis, "amazon"))
        for item in order["order_items"]
        if order["created_at"] >= since and item["product_id"] in of_kind
    )
    apis.supervisor.complete_task(answer=round(total, 2))


SCENARIO = Scenario("purchases", difficulty=2, pose=pose, solve=solve)
