"""A verifiers taskset with a tool server, two weighted rewards and a metric."""

import verifiers.v1 as vf

__all__ = ["AtlasTaskset"]


class Atlas(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "atlas"

    @vf.tool
    def capital(self, country: str) -> str:
        """Look up a capital."""
        return "Sucre" if country == "Bolivia" else "Unknown"


class Question(vf.TaskData):
    answer: str


class AtlasTask(vf.Task[Question]):
    @classmethod
    def toolsets(cls, config):
        return [Atlas(vf.ToolsetConfig())]

    @vf.reward(weight=0.75)
    async def correct(self, trace) -> float:
        if "Crash" in (reply := trace.last_reply or ""):
            raise ValueError("The grader broke.")
        return float(self.data.answer in reply)

    @vf.reward(weight=0.25)
    async def replied(self, trace) -> float:
        return float(trace.num_turns > 0)

    @vf.metric
    async def turns(self, trace) -> float:
        return float(trace.num_turns)


class AtlasTaskset(vf.Taskset[AtlasTask, vf.TasksetConfig]):
    def load(self):
        question = Question(prompt="Name the capital of Bolivia.", answer="Sucre")
        return [AtlasTask(question, self.config.task)]


if __name__ == "__main__":
    Atlas.run()
