// Lists a run's rollouts, with filters and paging.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, duration, exact, number } from "./format.js";
import { envColumn, fetchList, filters, lastColumns, ORDERS, pager } from "./listing.js";
import { unstored } from "./run_facts.js";
import { badge, card, empty, field, heading, link, select, table } from "./widgets.js";

export async function rolloutsView({ values, signal }) {
  const runs = await get("page/runs", {}, signal);
  if (!runs.length) return [heading("Rollouts"), card(null, empty("There are no runs yet."))];
  values.run ||= (runs.findLast((run) => !run.evaluation_of) ?? runs.at(-1)).run_id;
  const found = await fetchList("rollouts", values, signal);
  const numeric = (label, name, step) =>
    field(label, h("input", { name, type: "number", step, value: values[name] }));
  const reasons = new Set([...found.stop_reasons, values.stop_reason].filter(Boolean));
  const columns = [
    [
      "Task",
      (row) =>
        link("group", { run: values.run, number: row.number, members: row.member }, row.task_id),
      "name",
    ],
    envColumn(found),
    ["Group", (row) => String(row.number), "number"],
    ["Member", (row) => String(row.member), "number"],
    ["Reward", (row) => exact(row.reward), "number strong"],
    ["Advantage", (row) => number(row.advantage), "number"],
    ["Stop reason", (row) => [badge(row.stop_reason), row.failure && ` ${row.failure}`]],
    ["Turns", (row) => count(row.turns - row.prefix_turns), "number"],
    ["Sampled tokens", (row) => count(row.tokens), "number"],
    ["Version", (row) => count(row.version), "number"],
    ["Time", (row) => duration(row.seconds), "number"],
    ...lastColumns("rollouts", values, found),
  ];
  const { pruned, dropped = {} } = runs.find((run) => run.run_id === values.run) ?? {};
  const unlisted = [...(pruned ? [["pruned", pruned]] : []), ...unstored(dropped)];
  return [
    heading("Rollouts"),
    card(
      null,
      filters(
        "rollouts",
        values,
        runs,
        found,
        numeric("Reward from", "min_reward", "any"),
        numeric("Reward to", "max_reward", "any"),
        field("Stop reason", select("stop_reason", [["", "any"], ...reasons], values.stop_reason)),
        numeric("Version", "version", 1),
        field("Order", select("order", ORDERS, values.order)),
      ),
    ),
    found.notices,
    unlisted.length > 0 &&
      h(
        "p.notice",
        {},
        `Some groups are not stored, and so not listed: ${unlisted.map(([why, groups]) => `${count(groups)} ${why}`).join(", ")}.`,
      ),
    card(
      null,
      found.total
        ? [table(columns, found.rows), pager("rollouts", values, found)]
        : empty("No rollout matches."),
    ),
  ];
}
