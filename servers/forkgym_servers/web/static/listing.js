// Holds what the lists of rollouts and of trees share: their address, filters and paging.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, source } from "./format.js";
import { button, field, go, link, remember, select } from "./widgets.js";

export const ORDERS = [
  ["newest", "newest"],
  ["oldest", "oldest"],
  ["best", "highest reward"],
  ["worst", "lowest reward"],
  ["longest", "most tokens"],
  ["slowest", "slowest"],
];
const STARTS = [
  ["true", "the true start"],
  ["middle", "the middle"],
];

const isCount = (text) => /^\d{1,15}$/.test(text);
const isNumber = (text) => /^-?(\d+|\d*\.\d+)(e[+-]?\d+)?$/i.test(text) && isFinite(text);
const isAmong = (options) => (text) => options.some(([value]) => value === text);
const CHECKS = {
  offset: isCount,
  version: isCount,
  min_reward: isNumber,
  max_reward: isNumber,
  order: isAmong(ORDERS),
  start: isAmong(STARTS),
};

/**
 * Fetch the page of a list that the address asks for, or the nearest that exists. `values` and the
 * address are corrected to name what is shown, so that a copy of the address shows it again.
 */
export async function fetchList(view, values, signal) {
  const notes = [];
  for (const [name, isValid] of Object.entries(CHECKS)) {
    if (!values[name] || isValid(values[name])) continue;
    notes.push(`The address had ${name}=${values[name]}, which is not valid and was left out.`);
    delete values[name];
  }
  let found = await get(`page/${view}`, values, signal);
  if (!found.rows.length && Number(values.offset)) {
    const last = Math.max(Math.ceil(found.total / found.page) - 1, 0) * found.page;
    notes.push(`The list ends before offset ${values.offset}, so this is its last page.`);
    values.offset = last || null;
    found = await get(`page/${view}`, values, signal);
  }
  signal.throwIfAborted();
  remember(view, values);
  const notices = [...notes, found.damage].filter(Boolean).map((note) => h("p.notice", {}, note));
  return { ...found, notices };
}

/** Build a filter form whose values are kept in the page's address. */
export function filters(view, values, runs, found, ...fields) {
  const { envs = [] } = runs.find((run) => run.run_id === values.run) ?? {};
  const choices = new Set([...envs, values.env].filter(Boolean));
  const splits = new Set([...found.splits, values.split].filter(Boolean));
  const text = (label, name) =>
    field(label, h("input", { name, type: "search", value: values[name] }));
  const form = h(
    "form.controls",
    {},
    runPicker(view, runs, values.run),
    choices.size > 1 && field("Environment", select("env", [["", "any"], ...choices], values.env)),
    (splits.size > 1 || values.split) &&
      field("Split", select("split", [["", "any"], ...splits], values.split)),
    text("Task is", "task_id"),
    text("Task contains", "task"),
    (found.has_middle || values.start) &&
      field("Started from", select("start", [["", "anywhere"], ...STARTS], values.start)),
    fields,
    h("button", {}, "Filter"),
  );
  const apply = (event) => {
    event.preventDefault();
    const before = location.hash;
    go(view, Object.fromEntries(new FormData(form)));
    // Reload even if the filter is unchanged, since a live run may have more rollouts by now.
    if (location.hash === before) dispatchEvent(new Event("hashchange"));
  };
  form.addEventListener("submit", apply);
  form.addEventListener("change", (event) => event.target.matches("select") && apply(event));
  return form;
}

function runPicker(view, runs, chosen) {
  const label = (run) =>
    `${run.run_id} · ${run.envs.join(", ")}${run.evaluation_of ? " · evaluation" : ""}`;
  const picker = select(
    "run",
    runs.toReversed().map((run) => [run.run_id, label(run)]),
    chosen,
  );
  picker.addEventListener(
    "change",
    (event) => (event.stopPropagation(), go(view, { run: picker.value })),
  );
  return field("Run", picker);
}

/** Return what tells a row's task from others with the same id. */
const sourceOf = (row, { splits }) => ({ env: row.env, split: splits[1] ? row.split : null });

export const envColumn = (found) => ["Environment", (row) => source(sourceOf(row, found))];

/** Return the columns that end both lists. */
export function lastColumns(view, values, found) {
  const only = (row) => {
    const task = { ...sourceOf(row, found), task_id: row.task_id, task: null, offset: null };
    return link(view, { ...values, ...task }, "Only this task");
  };
  return [
    found.has_middle && ["Given turns", (row) => count(row.prefix_turns), "number"],
    !values.task_id && ["", only],
  ].filter(Boolean);
}

export function pager(view, values, { total, page }) {
  const offset = Number(values.offset ?? 0);
  const step = (label, to, possible) =>
    button(label, () => go(view, { ...values, offset: to }), { disabled: !possible });
  return h(
    "div.pager",
    {},
    h(
      "span",
      {},
      `${count(Math.min(offset + 1, total))}–${count(Math.min(offset + page, total))} of ${count(total)}`,
    ),
    step("Previous", Math.max(offset - page, 0), offset > 0),
    step("Next", offset + page, offset + page < total),
  );
}
