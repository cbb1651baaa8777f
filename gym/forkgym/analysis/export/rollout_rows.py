"""Chooses the rollouts that an export holds, and turns each into a row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from forkgym.analysis.export.image_column import has_images, in_trl_vision_form
from forkgym.analysis.saved_groups import Saved
from forkgym.errors import BadRequest
from forkgym.records import is_solved, players_of
from forkgym.tokens.prompt_building import arguments_of

FROM_THE_MIDDLE = "started from the middle"
SFT_COLUMNS = (
    "messages",
    "tools",
    "env",
    "split",
    "task_id",
    "id",
    "reward",
    "env_reward",
    "stop_reason",
    "agent",
)


@dataclass
class RolloutRows:
    """Makes a row of each wanted rollout, and counts the others by why they were left out."""

    sft: bool = False
    min_reward: float | None = None
    keep_failed: bool = False
    written: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    lack_tools: int = 0
    """This counts the conversations that call tools whose schemas were not recorded."""
    changed_tools: int = 0
    """This counts the conversations whose tools changed, which one list cannot show."""

    def by_group(self, groups: Iterable[Saved]) -> Iterator[list[Saved]]:
        """Yield the rows of each group that has any. Raise if no rollout is left at all."""
        for group in groups:
            rows = []
            for rollout in _by_player(group["rollouts"]) if self.sft else group["rollouts"]:
                if cause := self._cause_to_leave_out(group, rollout):
                    self.left_out[cause] += 1
                    continue
                row = _flatten(group, rollout)
                self.changed_tools += self.sft and "tools" in rollout
                rows.append(self._sft_row(row) if self.sft else row)
            if rows:
                self.written += len(rows)
                yield rows
        if not self.written:
            if FROM_THE_MIDDLE in self.left_out:
                raise BadRequest(
                    f"No rollout is left to export ({self.omissions()}). A conversation cannot "
                    "mark the turns that were given. Export their tokens in another format, or "
                    "sample without start_from."
                )
            filtered = self.left_out.keys() - {"failed", "masked", "without a reply"}
            raise BadRequest(
                f"No rollout is left to export ({self.omissions() or 'the groups are empty'}). "
                + ("Give a lower --min-reward." if filtered else "See `gym report` for the cause.")
            )

    def omissions(self) -> str:
        return ", ".join(f"{count} {cause}" for cause, count in self.left_out.most_common())

    def _cause_to_leave_out(self, group: Saved, rollout: Saved) -> str | None:
        filtered = self.sft or self.min_reward is not None
        if rollout["failure"]:
            return "failed" if filtered or not self.keep_failed else None
        if self.sft and group.get("prefix_turns"):  # A trainer would learn the given replies too.
            return FROM_THE_MIDDLE
        if filtered and not is_solved(rollout, self.min_reward):
            return "not solved" if self.min_reward is None else f"below {self.min_reward:g}"
        if self.sft and rollout.get("masked"):
            return "masked"
        if self.sft and not any(map(_is_reply, rollout["messages"])):
            return "without a reply"
        return None

    def _sft_row(self, row: Saved) -> Saved:
        """Cut a row after its last reply: the rest teaches nothing, and may reveal the answer."""
        messages = row["messages"]
        last = max(index for index, message in enumerate(messages) if _is_reply(message))
        row["messages"] = [with_parsed_arguments(message) for message in messages[: last + 1]]
        self.lack_tools += not row.get("tools") and any(m.get("tool_calls") for m in messages)
        row = {name: row[name] for name in SFT_COLUMNS if name in row}
        return in_trl_vision_form(row) if has_images(row) else row


def _by_player(rollouts: list[Saved]) -> Iterator[Saved]:
    """Yield the rollouts, but of a game each player's conversation with that player's reward."""
    for rollout in rollouts:
        if rollout["failure"] or not (players := players_of(rollout)):
            yield rollout
            continue
        for player in players:
            own: Saved = {"messages": player["messages"], "reward": player["reward"], "rewards": {}}
            own |= {"env_reward": player["env_reward"]} if "env_reward" in player else {}
            yield rollout | own | {"agent": player["name"]}


def _flatten(group: Saved, rollout: Saved) -> Saved:
    """Merge a group's fields into its rollout, including unknown ones.

    If both have a field, the group's is renamed to `group_NAME`.
    """
    shared = {
        f"group_{name}" if name in rollout else name: value
        for name, value in group.items()
        if name not in ("type", "rollouts", "tree")
    }
    return shared | rollout


def _is_reply(message: Saved) -> bool:
    return bool(message["role"] == "assistant")


def with_parsed_arguments(message: Saved) -> Saved:
    """Parse the arguments of tool calls, since many chat templates would quote a string twice."""
    if not message.get("tool_calls"):
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": arguments_of(call)}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}
