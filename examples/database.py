"""An environment in which the policy changes an SQLite database. See docs/guides/database.md."""

import json
import random
import sqlite3

from forkgym import Action, Environment, Step, Task, ToolCall, ToolError

CUSTOMERS = ("Ada", "Grace", "Alan")
STATEMENTS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_INSERT,
    sqlite3.SQLITE_UPDATE,
    sqlite3.SQLITE_DELETE,
}
# Functions such as random() and date() are left out, because a replay could not repeat them.
FUNCTIONS = {"abs", "avg", "coalesce", "count", "like", "lower", "max", "min", "round", "sum"}


def authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    """Allow reading and changing rows. ATTACH, which opens files, is among what is denied."""
    allowed = action in STATEMENTS or (action == sqlite3.SQLITE_FUNCTION and second in FUNCTIONS)
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


class Database(sqlite3.Connection):
    """An in-memory database that `copy.deepcopy` can copy, which is how an episode is forked."""

    def __init__(self) -> None:
        super().__init__(
            ":memory:",
            isolation_level=None,
            check_same_thread=False,  # A fork's own thread copies its parent's database.
            cached_statements=0,  # A cached statement would keep its count of instructions.
        )
        self.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1000)
        self.execute("PRAGMA max_page_count = 256")
        self.text_factory = lambda data: data.decode(errors="replace")  # SQL can store any bytes.

    def __deepcopy__(self, memo: dict[int, object]) -> "Database":
        copy = Database()
        self.backup(copy)
        return copy

    def run_untrusted(self, statement: str) -> list[tuple[object, ...]]:
        """Run one statement that the policy wrote, and return its first rows."""
        self.set_authorizer(authorize)
        # The limit counts instructions and not seconds, so a busy machine cannot trigger it.
        self.set_progress_handler(lambda: True, 1_000_000)
        try:
            return self.execute(statement).fetchmany(50)
        finally:
            self.set_authorizer(None)
            self.set_progress_handler(None, 0)


class Orders(Environment):
    """Cancel one customer's open orders, and change nothing else."""

    database: Database | None = None

    def sql(self, statement: str) -> str:
        """Run one SQLite statement, and return at most 50 rows."""
        try:
            return repr(self.database.run_untrusted(statement))
        except (sqlite3.Error, ValueError) as error:
            raise ToolError(str(error)) from None

    tools = [sql]

    def tasks(self, split: str) -> list[Task]:
        return [Task(name.lower(), {"customer": name}) for name in CUSTOMERS]

    def reset(self, task: Task, seed: int) -> str:
        customer = task.data["customer"]
        orders = [(name, status) for name in CUSTOMERS for status in ("open", "open", "shipped")]
        random.Random(seed).shuffle(orders)
        self.database = Database()
        self.database.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, customer, status)")
        self.database.executemany("INSERT INTO orders (customer, status) VALUES (?, ?)", orders)
        self.expected = [
            (number, name, "cancelled" if (name, status) == (customer, "open") else status)
            for number, (name, status) in enumerate(orders, start=1)
        ]
        return (
            "The table is orders(id, customer, status). "
            f"Set the status of {customer}'s open orders to 'cancelled', then say so."
        )

    def step(self, action: Action) -> Step:
        return self.call_tools(action) if action.tool_calls else Step("Thank you.", done=True)

    def reward(self) -> dict[str, float]:
        rows = self.database.execute("SELECT * FROM orders ORDER BY id").fetchall()
        return {"reward/success": float(rows == self.expected)}

    def close(self) -> None:
        if self.database is not None:
            self.database.close()

    def solution(self, task: Task) -> list[Action | str]:
        return cancel(f"customer = '{task.data['customer']}' AND status = 'open'")

    def wrong_solutions(self, task: Task) -> list[list[Action | str]]:
        return [cancel(f"customer = '{task.data['customer']}'"), cancel("status = 'open'")]


def cancel(condition: str) -> list[Action | str]:
    statement = f"UPDATE orders SET status = 'cancelled' WHERE {condition}"
    return [Action(tool_calls=(ToolCall("sql", json.dumps({"statement": statement})),)), "Done."]
