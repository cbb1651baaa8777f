// Works out from a stored rollout who played it, and which reply was which turn.

import { isReply } from "./transcript.js";

const MAIN = "main";

export const isOutside = ({ timings }) => timings?.agent != null;

export const rootsOf = ({ agents = [] }) => agents.filter(({ parent }) => !parent);

export const isGame = (rollout) => rootsOf(rollout).some(({ name }) => name !== MAIN);

/**
 * Return the rollout's turns, each with its `index`, its `advantage` if it has its own, and its
 * `number` in the episode. A built-in sub-agent's step has the number of the turn that it ran in,
 * and its own `step`.
 */
export function numberedTurns(rollout, { prefixTurns = 0, advantages = [] } = {}) {
  const subagents = isOutside(rollout) ? [] : (rollout.agents ?? []).filter((each) => each.parent);
  const steps = new Map(subagents.map(({ name }) => [name, 0]));
  let number = prefixTurns;
  return (rollout.turns ?? []).map((turn, index) => {
    if (steps.has(turn.agent)) steps.set(turn.agent, steps.get(turn.agent) + 1);
    else number++;
    return { ...turn, index, number, step: steps.get(turn.agent), advantage: advantages[index] };
  });
}

/** Count the turns that were sampled. Older data has only its messages to tell by. */
export const turnCount = (rollout, prefixTurns) =>
  rollout.turns
    ? numberedTurns(rollout).filter(({ step }) => !step).length
    : rollout.messages.filter(isReply).length - prefixTurns;

/**
 * Return what each reply of an agent's conversation was: a `turn`, a `given` turn's number, a part
 * of the prompt, a sub-agent's answer, or just the `reply` with that number.
 *
 * A prompt may hold example replies, so turns are counted from the end. That cannot be done for an
 * outside agent, which may call the model without acting, or if a failure cut a turn short.
 */
export function kindsOfReplies(rollout, { name = MAIN, parent, messages }, turns, prefixTurns) {
  const replies = messages.filter(isReply);
  const own = turns.filter(({ agent }) => agent === name);
  const given = isGame(rollout) || parent ? 0 : prefixTurns;
  const unplayed = replies.length - own.length;
  if (!rollout.turns || isOutside(rollout) || rollout.failure || unplayed < given)
    return replies.map((_, at) => ({ reply: at + 1 }));
  if (parent) return replies.map((_, at) => (own[at] ? { turn: own[at] } : { isAnswer: true }));
  return replies.map((_, at) => {
    if (at >= unplayed) return { turn: own[at - unplayed] };
    return at < unplayed - given ? { isPrompt: true } : { given: at - (unplayed - given) + 1 };
  });
}
