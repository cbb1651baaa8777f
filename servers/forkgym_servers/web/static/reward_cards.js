// Shows a run's rewards: their mean, each key, each role, and the groups that began in the middle.

import { lineChart, sparkline } from "./charts.js";
import { h } from "./dom.js";
import { count, number, source } from "./format.js";
import { sum } from "./run_facts.js";
import { address, card, facts, link, table } from "./widgets.js";

// In a run on several splits, each split of an environment counts as an environment of its own.
const byEnv = (rows) => [...Map.groupBy(rows, source)];
const rollouts = (rows) => sum(rows, (row) => row.rollouts);
const mean = (rows, name) => sum(rows, (row) => row[name] * row.rollouts) / rollouts(rows);
const versioned = (rows) => rows.filter((row) => row.version !== null);
const hasCurve = (rows) => new Set(versioned(rows).map((row) => row.version)).size > 1;
export const percent = (share) => (share == null ? number(null) : `${number(100 * share)}%`);

/** Return a function that lists an environment's sums with a name, or with names that begin so. */
function sumsOf(charts, isMiddle) {
  const rows = charts.sums
    .filter((row) => Boolean(row[2]) === isMiddle)
    .map(([env, version, , name, total, rollouts, split]) => {
      return { env, split, version, name, total, rollouts };
    });
  const envs = new Map(byEnv(rows));
  return (env, name) =>
    (envs.get(env) ?? []).filter((row) =>
      name.endsWith(":") ? row.name.startsWith(name) : row.name === name,
    );
}

/** Divide some sums by the counts in `whole`, or return null if there are no such sums. */
const ratio = (rows, whole, amount = "rollouts") =>
  rows.length ? sum(rows, (row) => row.total) / sum(whole, (row) => row[amount]) : null;

/** Return the `ratio` for each version, oldest first. */
function ratios(rows, whole, amount) {
  const [parts, wholes] = [rows, whole].map((each) => Map.groupBy(each, (row) => row.version));
  return [...parts]
    .filter(([version]) => version !== null)
    .map(([version, own]) => ({ x: version, y: ratio(own, wholes.get(version), amount) }))
    .sort((a, b) => a.x - b.x);
}

/** Build the series of one column of `rows`, whose points link to their rollouts. */
const curve = (name, rows, column, filter) => ({
  name,
  points: versioned(rows).map((row) => ({
    x: row.version,
    y: row[column],
    title: `${name}, version ${row.version}: ${number(row[column])} over ${count(row.rollouts)} rollouts`,
    href: address("rollouts", { ...filter, env: row.env, split: row.split, version: row.version }),
  })),
});

const chart = (series) => lineChart(series, { xLabel: count, whole: true });

/** Give each row the mean of its shaped rewards. */
function withShaping(rows, sums) {
  const changes = Map.groupBy(sums, (row) => row.version);
  const change = (row) => sum(changes.get(row.version) ?? [], (each) => each.total) / row.rollouts;
  return rows.map((row) => ({ ...row, shaped: row.reward + change(row) }));
}

/** Whether a mix has several splits of an environment whose groups were stored without theirs. */
function mergesSplits({ settings }, rows) {
  const parts = Map.groupBy(settings?.mix ?? [], (part) => part.env);
  const splits = (env) => new Set(parts.get(env)?.map((part) => part.split));
  return rows.some(({ env, split }) => !split && splits(env).size > 1);
}

export function rewardCard(run, charts) {
  const { versions, middle, endings } = charts;
  if (!versions.length) {
    const why = middle.length ? "from its task's true start " : "";
    return endings.length > 0 && card("Reward", h("p.empty", {}, `No rollout ${why}is scored.`));
  }
  const named = sumsOf(charts, false);
  const filter = { run: run.run_id, start: middle.length ? "true" : null };
  const series = [];
  const means = byEnv(versions).map(([env, own]) => {
    const [scored, shaping] = [named(env, "solved"), named(env, "shaping")];
    const [masked, turns] = ["masked", "turn_rewards"].map((name) => named(env, name));
    const [rows, last] = [withShaping(own, shaping), versioned(own).at(-1)];
    series.push(curve(env, rows, "reward", filter));
    if (shaping.length) series.push(curve(`${env}, shaped`, rows, "shaped", filter));
    return facts([
      [`Mean reward on ${env}`, number(mean(rows, "reward"))],
      hasCurve(own) && [`At version ${last.version}`, number(last.reward)],
      // An older run's sums lack its dropped groups, and the card of the keys says so.
      rollouts(scored) === rollouts(own) && ["Solved", percent(ratio(scored, scored))],
      shaping.length > 0 && ["Shaped", number(mean(rows, "shaped"))],
      masked.length > 0 && ["Masked", percent(ratio(masked, own))],
      turns.length > 0 && ["Turn rewards", number(ratio(turns, scored))],
    ]);
  });
  const notes = [
    "These are means over the scored rollouts, dropped and pruned ones too.",
    middle.length > 0 &&
      "Groups that started from the middle are left out, so the hardest tasks may be missing.",
    mergesSplits(run, versions) &&
      "A mean that names no split covers all of its environment's splits.",
    hasCurve(versions) && "A rollout counts under the version of its oldest token.",
    series.length > means.length &&
      "The trainer gets the shaped reward. Every other figure is the environment's own.",
    run.settings?.sampler === "mcts" && "A search picks its leaves by their rewards.",
    run.settings?.curriculum &&
      "The curriculum picks the tasks, so judge progress by an evaluation.",
  ];
  return card(
    hasCurve(versions) ? "Reward by policy version" : "Reward",
    means,
    hasCurve(versions) && chart(series),
    h("p.hint", {}, notes.filter(Boolean).join(" ")),
  );
}

export function middleCard(run, charts) {
  if (!charts.middle.length) return null;
  const [named, envs] = [sumsOf(charts, true), byEnv(charts.middle)];
  const filter = { run: run.run_id, start: "middle" };
  const curves = (column) => chart(envs.map(([env, own]) => curve(env, own, column, filter)));
  const shown = card(
    ["Started from the middle", link("rollouts", filter, "Read them")],
    envs.map(([env, own]) =>
      facts([
        [`Reward from the middle on ${env}`, number(mean(own, "reward"))],
        ["Solved from there", percent(ratio(named(env, "solved"), own))],
        ["Given turns", number(mean(own, "prefix_turns"))],
        ["Rollouts from there", count(rollouts(own))],
      ]),
    ),
    hasCurve(charts.middle) &&
      h(
        "div.grid",
        {},
        h("div", {}, h("h3", {}, "Reward by policy version"), curves("reward")),
        h("div", {}, h("h3", {}, "Given turns by policy version"), curves("prefix_turns")),
      ),
    h(
      "p.hint",
      {},
      "These rollouts were given the first turns of a known good trajectory. ",
      "Fewer turns are given as a task gets solved.",
    ),
  );
  shown.classList.toggle("wide", hasCurve(charts.middle));
  return shown;
}

/** List each environment's sums whose names begin with `prefix`, by the rest of the name. */
const listed = (charts, named, prefix) =>
  byEnv(charts.versions).flatMap(([env]) =>
    [...Map.groupBy(named(env, prefix), (row) => row.name.slice(prefix.length))].map(
      ([name, sums]) => ({ env, name, sums }),
    ),
  );

/** Build a table whose rows have an `env` and a `trend`, with their columns where they matter. */
function trendTable(columns, rows) {
  const at = (point) => point && h("span", { title: `version ${point.x}` }, number(point.y));
  const trend = [
    ["First version", (row) => at(row.trend[0]), "number"],
    ["By version", (row) => sparkline(row.trend)],
    ["Latest", (row) => at(row.trend.at(-1)), "number"],
  ];
  return table(
    [
      ...(byEnv(rows).length > 1 ? [["Environment", (row) => row.env]] : []),
      ...columns,
      ...(rows.some((row) => row.trend.length > 1) ? trend : []),
    ],
    rows,
  );
}

export function rewardKeysCard(run, charts) {
  const named = sumsOf(charts, false);
  const rows = listed(charts, named, "key:").map((row) => ({
    ...row,
    trend: ratios(row.sums, row.sums),
  }));
  if (!charts.versions.length) return null;
  const all = rollouts(charts.versions);
  const covered = sum(byEnv(charts.versions), ([env]) => rollouts(named(env, "solved")));
  const columns = [
    ["Key", (row) => row.name, "name"],
    ["Mean", (row) => number(ratio(row.sums, row.sums)), "number strong"],
  ];
  return card(
    "Reward keys",
    trendTable(columns, rows),
    covered < all &&
      h(
        "p.notice",
        {},
        `The keys and roles cover ${count(covered)} of ${count(all)} scored rollouts. `,
        charts.unread
          ? "The other groups are still being read."
          : "The other groups were dropped, pruned or damaged, and their keys are not stored.",
      ),
  );
}

export function rolesCard(run, charts) {
  const named = sumsOf(charts, false);
  const rows = listed(charts, named, "agents:").map(({ env, name, sums }) => {
    const exactly = (kind) => named(env, `${kind}:`).filter((row) => row.name === `${kind}:${name}`);
    const [rewards, rewarded] = [exactly("role"), exactly("rewarded")];
    return {
      env,
      name,
      agents: ratio(sums, named(env, "solved")),
      reward: ratio(rewards, rewarded, "total"),
      trend: ratios(rewards, rewarded, "total"),
    };
  });
  const columns = [
    ["Role", (row) => row.name || "main", "name"],
    ["Agents in a rollout", (row) => number(row.agents), "number"],
    ["Mean reward", (row) => number(row.reward), "number strong"],
  ];
  return (
    rows.some(({ name }) => name && name !== "main") &&
    card(
      "Players and sub-agents",
      trendTable(columns, rows),
      h("p.hint", {}, "A dash marks a role whose agents have no reward of their own."),
    )
  );
}
