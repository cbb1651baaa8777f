// Shows how fast a run's rollouts end, why they end, and its failed and slow attempts.

import { lineChart, shares } from "./charts.js";
import { h } from "./dom.js";
import { count, duration, number } from "./format.js";
import { sum } from "./run_facts.js";
import { address, badge, card, empty, table } from "./widgets.js";

export function activityCards(run, { endings, bars, bar_seconds: seconds }) {
  const total = sum(endings, (row) => row.rollouts);
  if (!total) return card(null, empty("No group has finished yet."));
  const tally = (key, prefix) =>
    [...Map.groupBy(endings, (row) => row[key])]
      .filter(([label]) => label)
      .map(([label, rows]) => ({
        label,
        value: sum(rows, (row) => row.rollouts),
        href: address("rollouts", { run: run.run_id, stop_reason: prefix + label }),
      }));
  const failures = tally("failure", "failed: ");
  return [
    card(
      "Stop reasons",
      shares(tally("stop_reason", ""), total),
      failures.length > 0 && [
        h("h3", {}, "Failed rollouts, by kind"),
        shares(failures, total, "failed"),
      ],
    ),
    bars.length > 0 && card("Throughput", throughput(bars, seconds)),
  ];
}

function throughput(bars, seconds) {
  const [unit, size] =
    sum(bars, ([n]) => n) / (bars.length * seconds) >= 2 ? ["second", 1] : ["minute", 60];
  const says = (rollouts, tokens, time) =>
    `${number((rollouts * size) / time)} rollouts a ${unit}${tokens ? `, and ${number(tokens / time)} sampled tokens a second` : ""}`;
  const step = [86400, 3600, 60].find((each) => bars.length * seconds > 4 * each) ?? 1;
  const points = bars.map(([rollouts, tokens], at) => ({
    x: ((at + 0.5) * seconds) / step,
    y: (rollouts * size) / seconds,
    title: says(rollouts, tokens, seconds),
  }));
  const overall = says(
    sum(bars, ([n]) => n),
    sum(bars, ([, n]) => n),
    bars.length * seconds,
  );
  const xLabel = (x) => `${number(x)} ${{ 86400: "d", 3600: "h", 60: "min", 1: "s" }[step]}`;
  return [
    lineChart([{ points }], { xLabel, from: 0 }),
    h("p.hint", {}, `Rollouts a ${unit}, since the start. On average ${overall}.`),
  ];
}

/** A search or a start from the middle is one attempt, which can have failed rollouts too. */
const fate = ({ outcome }) =>
  outcome === "scored" ? badge("partly failed", "failed") : badge(outcome);

export function attemptCards(run) {
  const task = ["Task", (attempt) => attempt.task_id, "name"];
  return [
    run.failures?.length > 0 &&
      card(
        "Latest failed attempts",
        table(
          [
            task,
            ["What followed", fate],
            ["Kind", (attempt) => attempt.failure.kind],
            ["Cause", (attempt) => attempt.failure.message, "text"],
          ],
          run.failures.toReversed(),
        ),
      ),
    run.slowest?.length > 0 &&
      card(
        "Running longest",
        table(
          [
            task,
            ["Member", (attempt) => count(attempt.member), "number"],
            [
              "For",
              (attempt) => duration(Math.max(Date.now() / 1000 - attempt.began, 0)),
              "number",
            ],
          ],
          run.slowest,
        ),
      ),
  ];
}
