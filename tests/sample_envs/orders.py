import asyncio

from forkgym import Environment, Step, Task, ToolError

SLOW_SECONDS = 0.2


class Orders(Environment):
    """Cancel the task's order. Each task's id names the part that is slow, if any."""

    def tasks(self, split):
        return [Task(part) for part in ("quick", "reset", "grader")]

    async def reset(self, task, seed):
        self.slow, self.cancelled = task.id, False
        await asyncio.sleep(SLOW_SECONDS * (self.slow == "reset"))
        return "Cancel order 7."

    async def search(self) -> str:
        """Search the orders, slowly."""
        await asyncio.sleep(SLOW_SECONDS)
        return "Order 7 is open."

    async def look(self, page: int) -> str:
        """Read a page of orders."""
        return f"Page {page}."

    async def cancel(self, order: int) -> Step:
        """Cancel an order."""
        if order != 7:
            raise ToolError(f"There is no order {order}.")
        self.cancelled = True
        return Step("Cancelled.", done=True)

    async def give_up(self) -> Step:
        """Stop."""
        return Step("Stopped.", done=True)

    tools = (search, look, cancel, give_up)

    async def step(self, action):
        return await self.call_tools_async(action)

    async def reward(self):
        await asyncio.sleep(SLOW_SECONDS * (self.slow == "grader"))
        return {"reward/success": float(self.cancelled)}
