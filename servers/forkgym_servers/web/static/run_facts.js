// Shows the counts at the top of a run's view, some of which the list of runs shows too.

import { h } from "./dom.js";
import { count } from "./format.js";
import { facts } from "./widgets.js";

const IN_STREAM = ["stale", "routes_lost", "damaged"];

export const isActive = (run) => ["running", "paused"].includes(run.status);
export const sum = (rows, value) => rows.reduce((total, row) => total + value(row), 0);

/** List the reasons for which groups were dropped before they were stored, with their counts. */
export const unstored = (dropped = {}) =>
  Object.entries(dropped).filter(([reason]) => !IN_STREAM.includes(reason));

export function progress(run) {
  const done = run.groups_done + sum(unstored(run.dropped), ([, groups]) => groups);
  if (!run.groups_total) return count(run.groups_done);
  const value = run.status === "done" ? run.groups_total : done;
  return h(
    "span.progress",
    {},
    h("progress", { value, max: run.groups_total }),
    `${count(run.groups_done)} of ${count(run.groups_total)}`,
  );
}

/** Say who took the turns. A file does not record that. */
export function player({ settings }) {
  if (!settings) return null;
  if (settings.policy !== "model") return "reference solution";
  return settings.agent ? `agent ${settings.agent}` : "built-in loop";
}

/** Count every failed attempt, and say what became of them. */
function failures(run, { endings, interrupted_failures: interrupted = 0 }) {
  const ended = sum(endings, (row) => (row.failure ? row.rollouts : 0));
  const dropped = unstored(run.dropped).length ? Math.max(ended - run.rollouts_failed, 0) : 0;
  const parts = [
    [run.rollouts_failed, "stored as failed"],
    [run.retries, "retried"],
    [dropped, "in dropped groups"],
    [interrupted, "in unfinished groups"],
  ].filter(([amount]) => amount);
  const said = parts.map(([amount, fate]) => `${count(amount)} ${fate}`).join(", ");
  return [count(sum(parts, ([amount]) => amount)), said && h("span.hint", {}, ` (${said})`)];
}

export function runFacts(run, charts) {
  return facts([
    ["Groups", progress(run)],
    ["Rollouts", count(run.rollouts_done)],
    ["Failures", failures(run, charts)],
    isActive(run) && ["Groups running", count(run.groups_running)],
    ...Object.entries(run.dropped ?? {}).map(([reason, groups]) => [
      `Dropped as ${reason}`,
      count(groups),
    ]),
    run.settings && ["Played by", player(run)],
    run.model && ["Model", run.model],
    run.model && ["Policy version", count(run.policy_version)],
    run.settings?.teacher && ["Teacher", run.settings.teacher],
    ...Object.entries(run.consumers ?? {}).map(([consumer, seq]) => [
      `Acknowledged by ${consumer}`,
      count(seq),
    ]),
  ]);
}
