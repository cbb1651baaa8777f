"""A verifiers taskset whose answer is left out of a task's JSON, and so would become empty."""

import pydantic
import verifiers.v1 as vf

__all__ = ["RiddleTaskset"]


class Riddle(vf.TaskData):
    answer: str = pydantic.Field("", exclude=True)


class RiddleTask(vf.Task[Riddle]):
    @vf.reward
    async def correct(self, trace) -> float:
        return float(self.data.answer in trace.last_reply)


class RiddleTaskset(vf.Taskset[RiddleTask, vf.TasksetConfig]):
    def load(self):
        return [RiddleTask(Riddle(prompt="What has keys and no lock?", answer="piano"))]
