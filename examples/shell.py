"""An environment in which the policy runs shell commands. See docs/guides/shell.md."""

import random

from forkgym import Action, Container, ContainerImage, ContainerLimits, Environment, Step, Task

LEVELS = ("ERROR", "WARNING", "INFO")
PROGRAMS = ("cat", "cut", "grep", "head", "ls", "mkdir", "rm", "sed", "sleep", "sort", "tail", "wc")
LIMITS = ContainerLimits(memory_mb=256, disk_mb=100, output_bytes=4000, seconds=10)


class Logs(Environment):
    """Count the lines of one level in a log file, with bash."""

    isolation = "container"

    def tasks(self, split: str) -> list[Task]:
        return [Task(level.lower(), {"level": level}) for level in LEVELS]

    def image(self) -> ContainerImage:
        return ContainerImage.from_host(PROGRAMS, self.cache_dir)

    def install(self) -> None:
        self.image()  # This makes the image, and later calls find it in the cache.

    async def reset(self, task: Task, seed: int) -> str:
        levels = [*LEVELS, *random.Random(seed).choices(LEVELS, k=200)]
        self.expected = str(levels.count(task.data["level"])).encode()
        self.container = await Container.start(self.image(), limits=LIMITS)
        await self.container.write_file("app.log", "".join(f"{each} event\n" for each in levels))
        return (
            f"Write the number of {task.data['level']} lines in /app.log to /count.txt. "
            "Put your commands in a ```bash block. A reply without one ends the task."
        )

    async def step(self, action: Action) -> Step:
        reply = action.text.rpartition("</think>")[2]
        command, closed, _ = reply.partition("```bash\n")[2].partition("```")
        if not closed:
            return Step("Goodbye.", done=True)
        result = await self.container.run(command)
        stopped = f" It reached the {result.limit} limit." if result.limit else ""
        return Step(f"Exit status {result.status}.{stopped}\n{result.output}")

    async def reward(self) -> dict[str, float]:
        try:
            written = await self.container.read_file("count.txt", max_bytes=100)
        except OSError:  # The policy left nothing there, or a folder, a pipe or a huge file.
            written = b""
        return {"reward/success": float(written.strip() == self.expected)}

    def solution(self, task: Task) -> list[str]:
        return [f"```bash\ngrep -c {task.data['level']} app.log > count.txt\n```", "Done."]

    def wrong_solutions(self, task: Task) -> list[list[str]]:
        return [["```bash\nwc -l < app.log > count.txt\n```", "Done."]]
