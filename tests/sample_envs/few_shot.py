from forkgym import Environment, Step, Task


class FewShot(Environment):
    """Its prompt holds an example answer. Only a first reply of 7, and then 8, solves it."""

    def tasks(self, split):
        return [Task("sums")]

    def reset(self, task, seed):
        self.answers = []
        said = [("user", "1 + 1?"), ("assistant", "2"), ("user", "3 + 4?")]
        return [{"role": role, "content": content} for role, content in said]

    def step(self, action):
        self.answers.append(action.text)
        done = len(self.answers) == 2
        return Step("Thanks." if done else "4 + 4?", done=done, reward=len(self.answers) / 4)

    def reward(self):
        return {"reward/success": float(self.answers == ["7", "8"])}

    def solution(self, task):
        return ["7", "8"]
