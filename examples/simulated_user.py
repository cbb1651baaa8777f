"""A second model plays a restaurant's customer. See docs/guides/simulated-user.md."""

from forkgym import Environment, Step, Task

PERSONA = "You phone to book a table on {day} for {people} people. Give a detail only if asked."


class Booking(Environment):
    second_models = ["user"]

    def book(self, day: str, people: int) -> Step:
        """Book a table for a day of the week, which ends the call."""
        self.booked = {"day": day.capitalize(), "people": people}
        return Step("The table is booked.", done=True)

    tools = [book]

    def tasks(self, split):
        return [Task(d.lower(), {"day": d, "people": n}) for d, n in [("Friday", 2), ("Sunday", 6)]]

    def reset(self, task, seed):
        self.wanted, self.booked = dict(task.data), None
        self.call = [{"role": "system", "content": PERSONA.format(**task.data)}]
        return f"You take bookings. A customer says: {self.tell_customer('How can I help?')}"

    def step(self, action):
        if action.tool_calls:
            return self.call_tools(action)
        return Step(self.tell_customer(action.text), truncated=len(self.call) > 20)

    def tell_customer(self, text):
        self.call.append({"role": "user", "content": text[:500] or "..."})
        reply = self.ask_model("user", self.call, max_tokens=100)
        self.call.append(reply.message)
        return reply.text

    def reward(self):
        return {"reward/success": float(self.booked == self.wanted)}
