// Shows what a curriculum has played, and whether it finds groups that can teach.

import { get } from "./api.js";
import { lineChart, shares } from "./charts.js";
import { h } from "./dom.js";
import { count, source } from "./format.js";
import { percent } from "./reward_cards.js";
import { sum } from "./run_facts.js";
import { card, facts, link, table } from "./widgets.js";

export async function curriculumCards(run, signal) {
  // A file does not say whether a curriculum chose its tasks.
  if (run.settings && !run.settings.curriculum) return null;
  const { versions, outcomes, tasks } = await get("page/curriculum", { run: run.run_id }, signal);
  if (!tasks.length) return null;
  const rows = Object.entries(outcomes).map(([label, value]) => ({ label, value }));
  const played = sum(rows, (row) => row.value);
  const [mixed, groups] = ["mixed", "groups"].map((key) => sum(versions, (row) => row[key]));
  const points = versions
    .filter((row) => row.version !== null)
    .map((row) => ({
      x: row.version,
      y: row.mixed / row.groups,
      title: `Version ${row.version}: ${count(row.mixed)} of ${count(row.groups)} groups`,
    }));
  const filter = ({ env, split, task_id }) => ({ run: run.run_id, env, split, task_id });
  const columns = [
    ["Task", (row) => link("rollouts", filter(row), row.task_id), "name"],
    ["Environment", source],
    ["Groups", (row) => count(row.groups), "number"],
    ["Solved", (row) => percent(row.scored ? row.solved / row.scored : null), "number"],
  ];
  return [
    card(
      run.settings ? "Curriculum" : "Tasks",
      facts([
        ["Tasks played", count(played)],
        ["Mixed groups", percent(mixed / groups)],
      ]),
      shares(rows, played, "running"),
      points.length > 1 && [
        h("h3", {}, "Share of mixed groups, by policy version"),
        lineChart([{ points }], { xLabel: count, whole: true }),
      ],
      h("p.hint", {}, "In a mixed group, some rollouts solved the task and some did not."),
    ),
    card(
      "Most played tasks",
      table(columns, tasks),
      h("p.hint", {}, "Pass rates cover the whole run, and only rollouts from the true start."),
    ),
  ];
}
