// Shows one run, and keeps its view current.

import { activityCards, attemptCards } from "./activity_cards.js";
import { get, poll, post } from "./api.js";
import { curriculumCards } from "./curriculum_cards.js";
import { diagnosis } from "./diagnosis.js";
import { h } from "./dom.js";
import { evaluationCard } from "./evaluation_card.js";
import { code } from "./highlight.js";
import { patch } from "./patch.js";
import { middleCard, rewardCard, rewardKeysCard, rolesCard } from "./reward_cards.js";
import { isActive, runFacts } from "./run_facts.js";
import { alertBox, badge, button, card, heading, link } from "./widgets.js";

// Each takes the run's status and the reply of page/charts, and returns its cards, if it has any.
const CARDS = [rewardCard, evaluationCard, middleCard, rewardKeysCard, rolesCard, activityCards];
// Each takes the run's status and an abort signal, and fetches its own data after the first paint.
const SECTIONS = [diagnosis, curriculumCards];

export async function runView({ values: { run: name }, signal, service }) {
  const [top, figures, plots, troubles] = [h("div"), h("div"), h("div.grid"), h("div")];
  const sections = SECTIONS.map((load) => ({ load, element: h("div.grid") }));
  const alert = alertBox();
  const refusal = alertBox();
  let [run, charts, resume] = [null, null, {}];
  let [checkedState, chartedState, chartedAt] = [null, null, 0];

  const act = (label, verb) =>
    button(label, () => {
      if (verb === "cancel" && !confirm(`Cancel run ${name}? Its finished groups are kept.`))
        return;
      checkedState = null; // The model may have changed since Resume was offered.
      refusal.attempt(() => post(`v1/runs/${encodeURIComponent(name)}/${verb}`).then(refresh));
    });

  function showTop() {
    const error = !run.damage?.includes(run.error) && run.error;
    const notes = [error, run.damage, run.pause_reason, ...(run.notes ?? [])].filter(Boolean);
    patch(
      top,
      heading(
        `${run.envs.join(", ")} · ${name}`,
        badge(run.status),
        run.evaluation_of &&
          link("run", { run: run.evaluation_of }, `An evaluation of ${run.evaluation_of}`),
        h("span.grow"),
        link("rollouts", { run: name }, "Read its rollouts"),
        resume.resumable && act("Resume", "resume"),
        service && isActive(run) && act("Cancel", "cancel"),
      ),
      notes.map((note) => h(run.error ? "p.alert" : "p.notice", {}, note)),
      resume.refusal &&
        !notes.includes(resume.refusal) &&
        h("p.notice", {}, `It cannot be resumed. ${resume.refusal}`),
    );
  }

  /** Ask the service, whose answer can wait for a model to load, whether to offer Resume. */
  async function checkResume() {
    const state = JSON.stringify([run.status, run.error, run.pause_reason]);
    if (!service || checkedState === state) return;
    [checkedState, resume] = [state, {}];
    if (run.status === "running") return;
    const answer = await get("page/resumable", { run: name }, signal).catch(() => null);
    if (checkedState !== state) return;
    if (answer) resume = answer;
    else checkedState = null;
    showTop();
  }

  /** Load a section in the background, one request at a time, and end with the latest status. */
  async function loadSection(section) {
    section.isStale = true;
    if (section.isLoading) return;
    section.isLoading = true;
    while (section.isStale && !signal.aborted) {
      section.isStale = false;
      const failed = (error) => h("p.alert", {}, error.message);
      patch(section.element, await section.load(run, signal).catch(failed));
    }
    section.isLoading = false;
  }

  async function refresh() {
    run = await get("page/run", { run: name }, signal);
    checkResume();
    showTop();
    const state = JSON.stringify([run.rollouts_done, run.dropped, run.status, run.evaluations]);
    const isOld = isActive(run) && performance.now() - chartedAt > 10_000;
    if (chartedState !== state || isOld || charts.unread) {
      charts = await get("page/charts", { run: name }, signal);
      [chartedState, chartedAt] = [state, performance.now()];
      patch(
        plots,
        charts.damage && h("p.notice.wide", {}, charts.damage),
        CARDS.map((cards) => cards(run, charts)),
      );
      sections.forEach(loadSection);
    }
    patch(figures, card(null, runFacts(run, charts)));
    patch(troubles, attemptCards(run));
    return run.status !== "file";
  }

  await refresh();
  // Even a run that is done can be evaluated, pruned or resumed, so only a file stops the polling.
  poll(signal, refresh, alert.show);
  const settings =
    run.settings &&
    h(
      "details.card",
      {},
      h("summary", {}, "Settings"),
      code(JSON.stringify(run.settings, null, 2), "json"),
    );
  const loaded = sections.map(({ element }) => element);
  return [top, alert.element, refusal.element, figures, plots, loaded, troubles, settings];
}
