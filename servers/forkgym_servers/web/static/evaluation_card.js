// Shows the evaluations of a training run, each of which is a run of its own on one version.

import { lineChart } from "./charts.js";
import { h } from "./dom.js";
import { count, number } from "./format.js";
import { percent } from "./reward_cards.js";
import { address, badge, card, empty, link, table } from "./widgets.js";

const interval = (row) => row.reward_interval?.map(number).join(" to ") ?? number(null);

function state(row) {
  if (row.status === "running") return `${count(row.groups_done)} of ${count(row.groups_total)}`;
  const failed = row.failed > 0 && `${count(row.failed)} failed`;
  return row.error ?? [failed, row.warning].filter(Boolean).join(". ");
}

const COLUMNS = [
  ["Version", (row) => link("run", { run: row.run_id }, String(row.version))],
  ["Tasks", (row) => row.tasks, "name"],
  ["Reward", (row) => number(row.reward), "number strong"],
  ["95% interval", interval, "number"],
  ["pass@1", (row) => percent(row.pass_at?.[1]?.value), "number"],
  ["Status", (row) => [badge(row.status), " ", state(row)], "text"],
];

export function evaluationCard({ evaluations = [], settings }) {
  if (!evaluations.length)
    return settings?.eval_every > 0 && card("Evaluations", empty("None has started yet."));
  const rows = evaluations.flatMap((evaluation) =>
    evaluation.summaries.length
      ? evaluation.summaries.map((own) => ({
          ...evaluation,
          ...own,
          tasks: `${own.env} · ${own.split}`,
        }))
      : evaluation,
  );
  const scored = rows.filter((row) => row.reward != null);
  const series = [...Map.groupBy(scored, (row) => row.tasks)].map(([name, own]) => ({
    name,
    points: own.map((row) => ({
      x: row.version,
      y: row.reward,
      range: row.reward_interval,
      title: `${name}, version ${row.version}: ${number(row.reward)} (${interval(row)})`,
      href: address("run", { run: row.run_id }),
    })),
  }));
  const list = table(COLUMNS, rows.toReversed());
  list.classList.add("short");
  return card(
    "Evaluations",
    series.some(({ points }) => points.length > 1) &&
      lineChart(series, { xLabel: count, whole: true }),
    list,
    h("p.hint", {}, "Each evaluation is sampled from one version, and weighs each task equally."),
  );
}
