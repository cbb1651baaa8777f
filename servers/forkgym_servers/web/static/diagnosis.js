// Shows why a run's rewards are zero, and where its time goes. The service words the findings.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, duration, number } from "./format.js";
import { card, empty, facts, link, table } from "./widgets.js";

const FRESH_MILLISECONDS = 10_000;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const share = (seconds, total) => `${duration(seconds)} (${number((100 * seconds) / total)}%)`;
const hint = (text) => text && h("p.hint", {}, text);

let latest;

/** Ask again only now and then while a run samples, because the service must open its groups. */
async function load(run, signal) {
  const isFresh =
    latest?.signal === signal &&
    latest.found.groups + latest.found.dropped.groups > 0 &&
    run.status === "running" &&
    performance.now() - latest.at < FRESH_MILLISECONDS;
  if (!isFresh) {
    const found = await get("page/diagnosis", { run: run.run_id }, signal);
    latest = { signal, found, at: performance.now() };
  }
  return latest.found;
}

/** Return the cards of the diagnosis. `run` is the run's status. */
export async function diagnosis(run, signal) {
  const { groups, summaries, dropped, run: clock } = await load(run, signal);
  const title = ({ env, split }, more = "") =>
    (summaries.length > 1 || more !== "") && h("h3", {}, `${env} · ${split}${more}`);
  const basis = groups
    ? hint(`This reads the latest ${count(groups)} stored groups, so no dropped or pruned one.`)
    : empty("No group is stored.");
  const zeros = summaries.map((summary) => [
    zeroRewards(run, summary, title(summary)),
    summary.from_middle &&
      zeroRewards(run, summary.from_middle, title(summary, " · begun in the middle")),
  ]);
  const times = summaries.map((summary) => [title(summary), rolloutTime(run, summary.time)]);
  return [
    card("Why rewards are zero", zeros, basis, droppedZeros(run, dropped)),
    card("Where the time goes", runTime(clock), times, groups > 0 && basis.cloneNode(true)),
  ];
}

/** A dropped group has no view of its own, and no `run` is given for it. */
const example = (run, { group_id: number, member, task_id: task }) =>
  run
    ? link("group", { run: run.run_id, number, members: member }, task)
    : `${task}, member ${member} of group ${number}`;

function droppedZeros(run, { groups, summaries }) {
  if (!groups) return null;
  const title = ({ env, split }, more = "") => h("h3", {}, `${env} · ${split} · dropped${more}`);
  return [
    summaries.map((summary) => [
      zeroRewards(null, summary, title(summary)),
      summary.from_middle &&
        zeroRewards(null, summary.from_middle, title(summary, " · begun in the middle")),
    ]),
    hint(
      `This reads the latest ${count(groups)} groups that drop_zero_variance dropped. To see ` +
        `them, run gym view ${run.run_id}@dropped with the service's --state-dir.`,
    ),
  ];
}

function zeroRewards(run, { zero_rewards: zeros, failure_causes: failures }, title) {
  if (!zeros.scored && !failures.length) return null;
  const rewarded = zeros.scored - zeros.rollouts;
  const rows = (heading, found, isFailure = false) =>
    found.length > 0 &&
    table(
      [
        ["Rollouts", (row) => count(row.rollouts), "number"],
        [heading, (row) => row.what ?? row.message, "text"],
        rewarded > 0 &&
          !isFailure && [
            `Of the ${count(rewarded)} with a reward`,
            (row) => count(row.cause === "unexplained" ? null : row.rewarded),
            "number",
          ],
        found.some((row) => row.advice) && ["What may help", (row) => row.advice, "text"],
        ["Example", (row) => example(run, row.example), "name"],
      ].filter(Boolean),
      found,
    );
  return [
    title,
    h("p", {}, `${count(zeros.rollouts)} of ${count(zeros.scored)} scored rollouts earned nothing.`),
    rows("What they did", zeros.causes),
    rows("Commonest errors", zeros.errors),
    rows("Commonest failures, which are not scored", failures, true),
  ];
}

function runTime({ seconds, findings }) {
  const parts = ["sampling", "trainer", "evaluations", "teacher", "other"];
  const total = seconds && sum(parts.map((name) => seconds[name] ?? 0));
  const part = (name) => (seconds[name] == null ? "Not known" : share(seconds[name], total));
  return [
    h("p", {}, findings.join(" ")),
    seconds &&
      facts([
        ["Sampling", part("sampling")],
        ["Waiting for the trainer", part("trainer")],
        seconds.evaluations > 0 && ["Waiting for evaluations", part("evaluations")],
        seconds.teacher > 0 && ["Waiting for the teacher", part("teacher")],
        ["Other", part("other")],
        ["Engines idle", part("engines_idle")],
      ]),
  ];
}

function rolloutTime(run, time) {
  if (!time) return h("p", {}, "The time of these rollouts is not known.");
  const total = sum(Object.values(time.seconds));
  const steps = [
    ...time.tools,
    ...(time.scoring ? [{ label: "closing and scoring", seconds: time.scoring }] : []),
  ];
  return [
    h("p", {}, `Within the rollouts: ${time.finding} ${time.advice}`),
    facts(Object.entries(time.seconds).map(([name, seconds]) => [name, share(seconds, total)])),
    time.tools.length > 0 &&
      table(
        [
          ["The environment, by tool", (row) => row.label, "text"],
          ["Time", (row) => share(row.seconds, total), "number"],
          ["Steps", (row) => count(row.steps), "number"],
          ["Longest", (row) => duration(row.max), "number"],
          ["Example", (row) => row.example && example(run, row.example), "name"],
        ],
        steps,
      ),
    time.unknown.map(hint),
  ];
}
