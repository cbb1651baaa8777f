"""Exports the preference pairs of searched groups, in the forms that TRL and ms-swift read."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from forkgym.analysis.export.image_column import (
    has_images,
    in_trl_vision_form,
    seen_images,
    with_image_tags,
    without_tags,
)
from forkgym.analysis.export.rollout_rows import with_parsed_arguments
from forkgym.analysis.saved_groups import Saved, SavedGroups
from forkgym.errors import BadRequest
from forkgym.formats.base import Format
from forkgym.formats.thoughts_as_text import MATCHED_CHARACTERS, format_that_wrote, text_format
from forkgym.sampling.search.delivered_tree import path
from forkgym.sampling.search.preference_pairs import preference_pairs
from forkgym.tokens.prompt_building import arguments_of, text_of

UNKNOWN_MARKERS = (
    "Some groups do not show how their model marks its thinking, so theirs was written in <think> "
    "tags. If the model uses other markers, export again with --model-format."
)


@dataclass
class PreferenceRows:
    """Makes a row of each pair. Without a `value_gap`, it uses the pairs that the run found.

    For ms-swift, thinking is written in `model_format`, or else as a stored run's tokens show it.
    """

    swift: bool
    value_gap: float | None = None
    model_format: str | None = None
    written: int = 0
    without_tree: int = 0

    def rows(self, groups: SavedGroups) -> Iterator[Saved]:
        trees = 0
        for group in groups:
            if not (tree := group.get("tree")):
                self.without_tree += 1
                continue
            trees, nodes = trees + 1, tree["nodes"]
            if any(node.get("player") for node in nodes):
                raise BadRequest(
                    f"{group['env']} has players, whose trees give no preference pairs. Export "
                    "the rollouts in another format."
                )
            parents = [node["parent"] for node in nodes]
            gap = self.value_gap
            make_row = partial(_swift_row, self._format(groups, group)) if self.swift else _trl_row
            for pair in tree["pairs"] if gap is None else preference_pairs(tree, gap):
                before = path(parents, pair["chosen"])[:-1]
                prompt = [message for node in before for message in nodes[node]["messages"]]
                chosen, rejected = (nodes[pair[k]]["messages"][0] for k in ("chosen", "rejected"))
                changes = (nodes[node]["tools"] for node in before[::-1] if "tools" in nodes[node])
                row = make_row(prompt, chosen, rejected, next(changes, group.get("tools")))
                self.written += 1
                yield (
                    row | {k: group[k] for k in ("env", "split", "task_id")} | {"gap": pair["gap"]}
                )
        if not trees:
            raise BadRequest("Pairs come from a tree. Sample with --sampler mcts or tree.")
        if not self.written:
            raise BadRequest(
                f"None of these {trees} trees has two replies that are far enough apart in value. "
                "Give a lower --value-gap, or search tasks that are sometimes solved."
            )

    def _format(self, groups: SavedGroups, group: Saved) -> Format:
        if self.model_format:
            return text_format(self.model_format)
        messages = (message for node in group["tree"]["nodes"] for message in node["messages"])
        if replies := [message for message in messages if message.get("reasoning_content")]:
            sampled = groups.sampled_text(group)
            # A tree also has messages that no rollout kept, and a template may drop a thought.
            shown = [r for r in replies if r["reasoning_content"][:MATCHED_CHARACTERS] in sampled]
            if family := format_that_wrote(shown, sampled):
                return family
            if shown:
                raise BadRequest(
                    f"In run {group['run_id']}, the model marks its thinking in a way that no "
                    "built-in or installed format does. Give the --model-format that the run was "
                    "sampled with, such as FILE.py:Class."
                )
            if UNKNOWN_MARKERS not in groups.notes:
                groups.notes.append(UNKNOWN_MARKERS)
        return text_format("hermes")


def _trl_row(
    prompt: list[Saved], chosen: Saved, rejected: Saved, tools: list[Saved] | None
) -> Saved:
    parts = {"prompt": prompt, "chosen": [chosen], "rejected": [rejected]}
    row: Saved = {name: [*map(with_parsed_arguments, messages)] for name, messages in parts.items()}
    row |= {"tools": _json(tools)} if tools else {}
    return in_trl_vision_form(row) if has_images(row) else row


def in_swift_vision_form(row: Saved, images: Sequence[str] = ()) -> Saved:
    """Add the images to an ms-swift row, once for each conversation that it has."""
    names = ("images", "rejected_images") if "rejected_messages" in row else ("images",)
    return row | {name: list(images) for name in names}


def _swift_row(
    family: Format, prompt: list[Saved], chosen: Saved, rejected: Saved, tools: list[Saved] | None
) -> Saved:
    """Return an ms-swift row.

    `rejected_response` holds only text, so a row with tools has two whole conversations instead.
    """
    if images := seen_images(prompt):
        *prompt, chosen, rejected = map(with_image_tags, [*prompt, chosen, rejected])
    escape: Callable[[str], str] = without_tags if images else str
    convert = partial(_swift_messages, family, escape)
    before = [each for message in prompt for each in convert(message)]
    row: Saved = {"messages": before + convert(chosen)}
    if tools:
        row["rejected_messages"] = before + convert(rejected)
        row |= dict.fromkeys(("tools", "rejected_tools"), escape(_json(tools)))
    else:
        row["rejected_response"] = convert(rejected)[0]["content"]
    return in_swift_vision_form(row, images) if images else row


def _swift_messages(family: Format, escape: Callable[[str], str], message: Saved) -> list[Saved]:
    """Convert a message for ms-swift, where thinking is in the text and each call is a message."""
    text, calls = text_of(message), message.get("tool_calls") or ()
    if thought := message.get("reasoning_content"):
        text = family.write_thought(escape(thought), text)
    role = "tool_response" if message["role"] == "tool" else message["role"]
    functions = ({"name": c["function"]["name"], "arguments": arguments_of(c)} for c in calls)
    text_messages = [{"role": role, "content": text}] if text or not calls else []
    return text_messages + [
        {"role": "tool_call", "content": escape(_json(function))} for function in functions
    ]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
