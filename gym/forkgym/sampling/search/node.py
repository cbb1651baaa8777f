"""Defines the nodes of a search tree while it grows. `delivered_tree.py` has their final form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from forkgym.agents.protocol import ForkableAgent
from forkgym.environment import Action
from forkgym.episode import Failure
from forkgym.records import Rollout
from forkgym.runtimes.service_calls.recording import RecordedCalls
from forkgym.tokens.call_tree import ModelCall


@dataclass(eq=False, repr=False)
class Node:
    """Holds one model call of a search, and the agent as it stands after that call.

    Its `kind` is `root`, `step` for a paused reply, `turn` for a call that completes a reply, or
    `end` if a limit or a failure came before any reply.
    """

    parent: Node | None
    kind: str
    agent: ForkableAgent
    seed: int
    call: ModelCall | None = None
    action: Action | None = None
    tokens: int = 0
    """The number of tokens sampled here: those of `call`, and of any summary before it."""
    failure: Failure | None = None
    """This is set if the model call failed."""
    rollout: Rollout | None = None
    """This is set if the episode ended at this node."""
    children: list[Node] = field(default_factory=list)
    queries: int = 0
    """The number of times that the model was asked to continue from this node."""
    samples: int = 1
    """The number of identical replies that were merged into this node, including its own."""
    priority: float = -float("inf")
    """When live episodes run short, the node with the lowest priority gives up its fork first."""
    service_calls: RecordedCalls = ()
    """The environment made these calls when it took the action, and a replay reuses the replies."""
    lost_reason: str = ""
    """If the episode could not be restored to this node, this says why."""

    # Only MCTS uses the remaining fields.
    visits: int = 0
    outcomes: list[float] = field(default_factory=list)
    trained_outcomes: list[float] = field(default_factory=list)
    """These leave masked rollouts out. They give the value that is delivered."""
    process_reward: float | None = None
    expanded: bool = False
    closed: bool = False
    """A closed node has nothing left to explore below it."""

    def __post_init__(self) -> None:
        parent = self.parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.environment_seconds: float = parent.environment_seconds if parent else 0.0
        """The time that the actions from the root to this node took."""
        self.last_turn: Node = parent.last_turn if parent and self.kind != "turn" else self
        """The latest node on this path that changed the environment, and so can hold its fork."""

    @property
    def lost(self) -> bool:
        return bool(self.lost_reason)

    @property
    def value(self) -> float | None:
        return sum(self.outcomes) / len(self.outcomes) if self.outcomes else None

    @property
    def trained_value(self) -> float | None:
        outcomes = self.trained_outcomes
        return sum(outcomes) / len(outcomes) if outcomes else None

    @property
    def failed(self) -> bool:
        return bool(self.rollout and self.rollout["failure"])

    def path_to_root(self) -> Iterator[Node]:
        """Yield this node and then each of its ancestors."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def subtree(self) -> Iterator[Node]:
        """Yield this node and its descendants depth first, with siblings in the order asked for."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.children)
