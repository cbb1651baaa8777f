"""Keeps an episode's calls to the model as a forest, and builds training sequences from them.

A call holds only the tokens that it added to the call that it continues. Calls never change, so
branches and forks share them.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct, field
from msgspec.structs import replace

from forkgym.records import TokenSequence, TokenSpan, VersionSpan
from forkgym.tokens.generation_request_and_result import ExpertRoutes, Generation, check_generation
from forkgym.tokens.prompt import ImageSpan, Prompt, with_images
from forkgym.tokens.routed_experts import checked_slice, join_slices

_UNPLACED = -1


class _Node(Struct, frozen=True, eq=False):
    """Is immutable, and equal only to itself. It is far quicker to make than a frozen dataclass."""

    __repr__ = object.__repr__  # The usual one would print every earlier call.


class Context(_Node, frozen=True):
    """The prompt of a call: every token of the `parent` call, if any, and then those `given`."""

    parent: ModelCall | None
    given: list[int]
    thinking: bool
    images: tuple[ImageSpan, ...] = ()
    """The images within `given`, with positions that count from its start."""

    @property
    def length(self) -> int:
        return (self.parent.end if self.parent else 0) + len(self.given)

    @property
    def routes_from(self) -> int:
        """The first position whose routed experts this call must report.

        That is the parent's last token, which first goes through the model in this call's prefill.
        """
        return self.parent.end - 1 if self.parent else 0

    def token_ids(self) -> list[int]:
        token_ids = self.parent.token_ids() if self.parent else []
        token_ids += self.given
        return token_ids

    def prompt(self) -> Prompt:
        """Return the whole prompt, with the images of the earlier calls too."""
        return with_images(Prompt(self.token_ids(), self.thinking), self.all_images())

    def all_images(self) -> tuple[ImageSpan, ...]:
        """Return every image of the prompt, with positions that count from the prompt's start."""
        if not (parent := self.parent):
            return self.images
        if not self.images:
            return parent.images
        return (*parent.images, *(image.shifted(parent.end) for image in self.images))

    def preceded_by(self, token_ids: list[int]) -> Context:
        """Return this context with `token_ids` between the parent's tokens and `given`."""
        images = tuple(image.shifted(len(token_ids)) for image in self.images)
        return replace(self, given=token_ids + self.given, images=images)

    def complete(self, number: int, generation: Generation, routed_experts: bool) -> ModelCall:
        """Return the finished call, or raise `EngineError` if a trainer could not trust it."""
        check_generation(generation)
        start, end = self.length, self.length + len(generation.token_ids)
        routes = None
        if routed_experts:
            earlier = self.parent.routes if self.parent else None
            routes = checked_slice(generation.routes, self.routes_from, end - 1, earlier)
        changes = [(start + index, version) for index, version in generation.version_changes]
        marks = [(start, generation.version), *changes, (end, 0)]
        versions: list[VersionSpan] = [
            {"version": version, "start": first, "end": min(last, end)}
            for (first, version), (last, _) in pairwise(marks)
            if first < min(last, end)
        ]
        sampled, logprobs = list(generation.token_ids), list(generation.logprobs)
        constrained, images = generation.constrained, self.all_images()
        return ModelCall(
            number, self, end, sampled, logprobs, versions, routes, constrained, images
        )


class ModelCall(_Node, frozen=True):
    """One finished call. `end` is the length of its prompt and its `sampled` tokens together."""

    number: int
    context: Context
    end: int
    sampled: list[int]
    logprobs: list[float]
    versions: list[VersionSpan]
    routes: ExpertRoutes | None
    constrained: int = 0
    """How many of the last sampled tokens a grammar constrained."""
    images: tuple[ImageSpan, ...] = ()
    """Every image of the call's prompt."""
    finished: float = field(default_factory=time.monotonic)

    def lineage(self) -> list[ModelCall]:
        """Return the calls that this one continues, oldest first, and then this one."""
        calls = [self]
        while parent := calls[-1].context.parent:
            calls.append(parent)
        return calls[::-1]

    def token_ids(self) -> list[int]:
        token_ids: list[int] = []
        for call in self.lineage():
            token_ids += call.context.given
            token_ids += call.sampled
        return token_ids


def sequences(calls: Sequence[ModelCall]) -> list[TokenSequence]:
    """Return one training sequence for each of `calls` that no other continues.

    Each of `calls` is trained on in the first sequence that holds it, and is context in the rest.
    """
    return placed_sequences(calls)[0]


def placed_sequences(
    calls: Sequence[ModelCall],
) -> tuple[list[TokenSequence], dict[ModelCall, int]]:
    """Return `sequences(calls)`, and for each call the index of the sequence that trains it."""
    continued = {call.context.parent for call in calls}
    places = dict.fromkeys(calls, _UNPLACED)
    ends = (call for call in calls if call not in continued)
    return [_sequence(call, index, places) for index, call in enumerate(ends)], places


def _sequence(last: ModelCall, index: int, places: dict[ModelCall, int]) -> TokenSequence:
    """Build the sequence that ends with `last`, and give its unplaced calls the place `index`."""
    lineage = last.lineage()
    loss_mask, logprobs = [0] * last.end, [0.0] * last.end
    versions = []
    constrained: list[TokenSpan] = []
    for call in lineage:
        if places.get(call) == _UNPLACED:
            places[call] = index
            loss_mask[call.context.length : call.end] = [1] * len(call.sampled)
            logprobs[call.context.length : call.end] = call.logprobs
            versions += [span.copy() for span in call.versions]
            if call.constrained:
                constrained.append({"start": call.end - call.constrained, "end": call.end})
    slices = [(call.number, call.routes) for call in lineage if call.routes]
    sequence: TokenSequence = {
        "token_ids": last.token_ids(),
        "loss_mask": loss_mask,
        "logprobs": logprobs,
        "policy_versions": versions,
        "routed_experts": join_slices(slices) if slices else None,
    }
    if constrained:
        sequence["constrained"] = constrained
    if last.images:
        sequence["images"] = [
            {"start": start, "end": start + length, "url": url}
            for start, length, url in last.images
        ]
    return sequence
