// Shows how a rollout ended: its rewards, its times, its agents and the figures of each turn.

import { h } from "./dom.js";
import { count, duration, exact, number } from "./format.js";
import { code } from "./highlight.js";
import { isOutside, numberedTurns } from "./rollout_turns.js";
import { badge, facts, failureNote, rewardDict, table } from "./widgets.js";

/** Return the environment's reward of a rollout or an agent, and the shaped one if there is one. */
export const rewardsOf = ({ reward, env_reward: own }) =>
  own == null ? { reward } : { reward: own, "shaped reward": reward };

export const advantageRange = (bounds) =>
  bounds ? [...new Set(bounds.map(number))].join(" to ") : number(null);

/** `figures` may give the group's `prefixTurns`, and the `advantages` of the rollout's turns. */
export function outcome(rollout, figures) {
  const { failure, timings = {}, incidents = {}, info = {}, tokens, agents = [] } = rollout;
  return h(
    "div.outcome",
    {},
    failureNote(failure),
    !failure && rewardDict({ ...rewardsOf(rollout), ...rollout.rewards }),
    facts([
      ["stop reason", badge(rollout.stop_reason)],
      ...Object.entries(timings).map(([name, seconds]) => [name, duration(seconds)]),
      ...Object.entries(incidents).map(([name, times]) => [name, count(times)]),
      ...Object.entries(tokens ?? {}).map(([name, length]) => [`${name} tokens`, count(length)]),
    ]),
    rollout.masked &&
      h(
        "p.notice",
        {},
        "This rollout was truncated, so mask_truncated masked it. Its reward counts in reports, " +
          "but it is not trained on, and is no part of the group's baseline.",
      ),
    agents.length > 1 && agentTable(agents),
    turnTable(rollout, numberedTurns(rollout, figures)),
    Object.keys(info).length > 0 &&
      h("details", {}, h("summary", {}, "info"), code(JSON.stringify(info, null, 2), "json")),
  );
}

/** Build a table, without the columns that no row has a value for. */
const sparseTable = (columns, rows) =>
  table(
    columns
      .filter(([, value]) => rows.some((row) => value(row) != null))
      .map(([title, value, format, kind]) => [title, (row) => format(value(row)), kind]),
    rows,
  );
const plain = (value) => value ?? "";

const agentTable = (agents) =>
  h(
    "div.agents",
    {},
    sparseTable(
      [
        ["Agent", (agent) => agent.name, plain],
        ["Role", (agent) => (agent.role === agent.name ? null : agent.role), plain],
        ["Started by", (agent) => agent.parent, plain],
        ["Own reward", (agent) => rewardsOf(agent).reward, exact, "number"],
        ["Shaped", (agent) => rewardsOf(agent)["shaped reward"], exact, "number"],
        ["Advantage", (agent) => agent.advantage, number, "number"],
      ],
      agents,
    ),
  );

function turnTable(rollout, turns) {
  if (!turns.length) return null;
  const sampled = ({ spans }) =>
    spans?.length ? spans.reduce((sum, { start, end }) => sum + end - start, 0) : null;
  const info = (turn) => (Object.keys(turn.info ?? {}).length ? JSON.stringify(turn.info) : null);
  const agent = (turn) => (turn.step ? `${turn.agent}, step ${turn.step}` : turn.agent);
  const list = sparseTable(
    [
      ["Turn", (turn) => turn.number, count],
      ["Agent", (turn) => (rollout.agents?.length > 1 ? agent(turn) : null), plain],
      ["Reward", (turn) => turn.reward, exact, "number"],
      ["Advantage", (turn) => turn.advantage, advantageRange, "number"],
      ["Tokens", sampled, count, "number"],
      ["Model", (turn) => turn.timings?.model, duration, "number"],
      ["Environment", (turn) => turn.timings?.environment, duration, "number"],
      ["Info", info, (text) => h("span", { title: text }, text), "name"],
    ],
    turns,
  );
  list.classList.add("short");
  // An outside agent's replies are not its turns, so only this table can show their figures.
  const open = isOutside(rollout) && turns.some(({ reward }) => reward != null);
  return h("details.turns", { open }, h("summary", {}, "Turn by turn"), list);
}
