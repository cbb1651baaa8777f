"""The scenarios, one module each: how a task is posed, solved and judged."""

from forkgym_envs.appworld.starter.scenarios import (
    alarms,
    debts,
    inbox,
    overdue,
    paperwork,
    playtime,
    purchases,
    receipts,
    requests,
    setlist,
    spending,
    wishlist,
)

SCENARIOS = (
    # Questions.
    playtime.SCENARIO,
    purchases.SCENARIO,
    spending.SCENARIO,
    # Changes in one app.
    alarms.SCENARIO,
    inbox.SCENARIO,
    overdue.SCENARIO,
    paperwork.SCENARIO,
    wishlist.SCENARIO,
    # Changes in one app that depend on another.
    debts.SCENARIO,
    receipts.SCENARIO,
    requests.SCENARIO,
    setlist.SCENARIO,
)
