// Shows the list of runs.

import { get, poll } from "./api.js";
import { h } from "./dom.js";
import { count, date } from "./format.js";
import { patch } from "./patch.js";
import { player, progress } from "./run_facts.js";
import { startForm } from "./start.js";
import { alertBox, badge, card, empty, heading, link, table } from "./widgets.js";

const COLUMNS = [
  ["Run", (run) => link("run", { run: run.run_id }, run.run_id), "name"],
  ["Environment", (run) => run.envs.join(", ")],
  ["Played by", player],
  ["Sampler", (run) => run.settings?.sampler],
  ["Status", (run) => badge(run.status)],
  ["Groups", progress],
  ["Rollouts", (run) => count(run.rollouts_done), "number"],
  ["Stored as failed", (run) => count(run.rollouts_failed), "number"],
  ["Retries", (run) => count(run.retries), "number"],
  ["Started", (run) => run.settings && date(run.created)],
];

export async function runsView({ signal, service }) {
  const list = h("div");
  const alert = alertBox();
  let shown;
  async function refresh() {
    const all = await get("page/runs", {}, signal);
    if (shown === (shown = JSON.stringify(all))) return;
    // A training run's view lists its evaluations, which would crowd out the other runs here.
    const ids = new Set(all.map((run) => run.run_id));
    const runs = all.filter((run) => !ids.has(run.evaluation_of));
    patch(list, runs.length ? table(COLUMNS, runs.toReversed()) : empty("There are no runs yet."));
  }
  await refresh();
  poll(signal, refresh, alert.show);
  return [
    heading("Runs"),
    alert.element,
    service && card("Start a run", startForm(service)),
    card(null, list),
  ];
}
