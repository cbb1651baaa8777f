"""Implements Monte Carlo tree search: select a node, expand it, roll out, and back-propagate."""

from __future__ import annotations

import itertools
import math
from collections.abc import Awaitable, Callable, Hashable, Iterable

from forkgym.agents.model_session import TokenSession
from forkgym.concurrency import gather_or_cancel
from forkgym.environment import Message
from forkgym.records import Shaping, is_solved
from forkgym.sampling.sampler_settings import SearchSettings
from forkgym.sampling.search.delivered_tree import blended_value, reply_key
from forkgym.sampling.search.expansion import TreeExpansion
from forkgym.sampling.search.node import Node
from forkgym.sampling.shaping import must_mask, shaped_reward

LOPSIDED_RATIO = 4  # Above this ratio of right to wrong answers, or the reverse, a search can stop.
MAX_FAILURES_IN_A_ROW = 3

ProcessScorer = Callable[[list[Message]], Awaitable[float]]


class Mcts:
    """Searches one task. Roll-outs stay in the tree, so every complete answer is a leaf."""

    def __init__(
        self,
        tree: TreeExpansion,
        settings: SearchSettings,
        scorer: ProcessScorer | None,
        shaping: Shaping | None,
    ) -> None:
        self._shaping = shaping
        self._tree, self._settings, self._scorer = tree, settings, scorer
        self._weight = settings.process_reward_weight or 0.0

    async def run(self) -> str:
        """Run the search, and return the reason why it stopped."""
        tree, iterations, failures = self._tree, 0, 0
        while not (stopped := self._reason_to_stop(iterations)):
            node = self._select()
            node.last_turn.priority = math.inf
            if await tree.forks.restore(node):
                iterations += 1
                failures = 0 if await self._expand(node, iterations) else failures + 1
                if failures == MAX_FAILURES_IN_A_ROW:
                    return "failed"
            node.last_turn.priority = iterations
            for ancestor in node.path_to_root():
                ancestor.closed = ancestor.lost or all(child.closed for child in ancestor.children)
        if not tree.has_scored_leaf:
            await self._finish_best_branch(iterations)
        return stopped if tree.has_scored_leaf else "failed"

    async def _finish_best_branch(self, iteration: int) -> None:
        """Finish the best branch from its last restorable node, since a group needs a rollout."""
        tree = self._tree
        for node in self._select(to_the_tip=True).path_to_root():
            node.last_turn.priority = math.inf
            if await tree.forks.restore(node):
                break
        await self._roll_out(child := await tree.sample_child(node), None, iteration)
        _back_up(node, [child])

    def _reason_to_stop(self, iterations: int) -> str | None:
        settings, tree = self._settings, self._tree
        answers = [leaf.rollout for leaf in tree.leaves if leaf.rollout and not leaf.failed]
        right = sum(is_solved(answer, settings.min_reward) for answer in answers)
        wrong = len(answers) - right
        reasons = {
            "max_solutions": right >= (settings.max_solutions or math.inf),
            "too_easy": len(answers) >= (settings.too_easy or math.inf)
            and right > LOPSIDED_RATIO * wrong,
            "too_hard": len(answers) >= (settings.too_hard or math.inf)
            and wrong > LOPSIDED_RATIO * right,
            "exhausted": tree.root.closed,
            "max_iterations": iterations >= settings.max_iterations,
            "max_search_tokens": tree.tokens >= (settings.max_search_tokens or math.inf),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _select(self, to_the_tip: bool = False) -> Node:
        """Follow the best children to an unexpanded node, or with `to_the_tip` to the deepest."""
        node = self._tree.root
        while node.expanded or to_the_tip:
            if not (choices := [child for child in node.children if not child.closed]):
                break
            node = max(choices, key=self._ucb)
        return node

    def _ucb(self, node: Node) -> tuple[float, int]:
        """Return the node's upper confidence bound, with its visits to break ties.

        A branch with no outcome yet ranks first, so that it is followed down. An exploration bonus
        there would make the search breadth first.
        """
        assert node.parent
        value = blended_value(node.value, node.process_reward, self._weight)
        if value is None:
            return math.inf, node.visits
        if node.parent.outcomes:
            uncertainty = math.sqrt(math.log(node.parent.visits + 1) / (node.visits + 1))
            value += self._settings.exploration_rate * uncertainty
        return value, node.visits

    async def _expand(self, node: Node, iteration: int) -> bool:
        """Sample the node's children and roll each out. Return False if every roll-out failed."""
        settings, tree = self._settings, self._tree
        assert settings.width
        known = {_identity(child): child for child in node.children}
        new = []
        for child in await gather_or_cancel(
            tree.sample_child(node) for _ in range(settings.width - node.queries)
        ):
            if (first := known.setdefault(_identity(child), child)) is child:
                new.append(child)
            else:
                first.samples += 1
        depth = settings.rollout_depth if node.depth >= settings.rollout_start_depth else 0
        ends = await gather_or_cancel(self._roll_out(child, depth, iteration) for child in new)
        await gather_or_cancel(map(self._add_process_reward, node.children))
        node.expanded = True
        _back_up(node, node.children)
        return not ends or not all(end.failed for end in ends)

    async def _roll_out(self, child: Node, depth: int | None, iteration: int) -> Node:
        """Roll out from `child`. An unfinished or failed roll-out has no value, not 0.

        A masked one still guides the search. Without a value its branch would always rank first,
        and the search would spend its budget on rollouts that nothing trains on.
        """
        last = await self._tree.follow(child, depth, lambda n: iteration + child.depth - n.depth)
        last.closed = bool(last.rollout)
        reward = trained = None
        if (rollout := last.rollout) and not last.failed:
            shaping = self._shaping
            reward = shaped_reward(rollout, shaping) if shaping else rollout["reward"]
            trained = None if shaping and must_mask(rollout, shaping) else reward
        for node in itertools.takewhile(lambda node: node is not child.parent, last.path_to_root()):
            _visit(node, reward, trained)
        return last

    async def _add_process_reward(self, node: Node) -> None:
        if self._scorer and self._weight and node.kind != "end" and not node.failed:
            messages, model = list(node.agent.model.messages), node.agent.model
            if node.kind == "step" and isinstance(model, TokenSession):
                messages.append(model.transcript.reply())
            node.process_reward = await self._scorer(messages)


def _back_up(node: Node, children: list[Node]) -> None:
    """Give `node` and its ancestors the value of the best of `children`."""
    best = _best(child.value for child in children)
    best_trained = _best(child.trained_value for child in children)
    for ancestor in node.path_to_root():
        _visit(ancestor, best, best_trained)


def _visit(node: Node, outcome: float | None, trained: float | None) -> None:
    node.visits += 1
    if outcome is not None:
        node.outcomes.append(outcome)
    if trained is not None:
        node.trained_outcomes.append(trained)


def _best(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _identity(node: Node) -> Hashable:
    """Return a key that merges children with equal text, however tokenized, but no failures."""
    model = node.agent.model
    if node.failure or node.failed:
        return node
    if node.kind == "end":
        return node.agent.stop_reason
    if node.call and isinstance(model, TokenSession):
        return node.kind, model.text_of(node.call)
    return reply_key(node.agent.model.messages[node.agent.model.reply_indexes[-1]])
