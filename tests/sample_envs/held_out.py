from forkgym import Environment, Step, Task


class HeldOut(Environment):
    """Two turns. The reward is the first reply's digit over 9, and the prompt names the split."""

    splits = ("train", "test")
    reward_defaults = {"reward/success": 0.0}

    def tasks(self, split):
        return [Task(f"{split}-{n}", {"prompt": f"{split} {n}"}) for n in range(4)]

    async def reset(self, task, seed):
        self.replies = []
        return f"{task.data['prompt']} {seed}"

    async def step(self, action):
        self.replies.append(action.text)
        return Step("again", done=len(self.replies) == 2)

    async def reward(self):
        digit = self.replies[0][:1] if self.replies else ""
        return {"reward/success": int(digit) / 9 if digit.isdecimal() else 0.0}
