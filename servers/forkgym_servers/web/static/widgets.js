// Defines the widgets that several views share.

import { query } from "./api.js";
import { fill, h } from "./dom.js";
import { exact } from "./format.js";
import { patch } from "./patch.js";

export const address = (view, values = {}) => `#${view}?${query(values)}`;
export const go = (view, values) => void (location.hash = address(view, values));
export const link = (view, values, ...children) =>
  h("a", { href: address(view, values) }, children);

/** Change the address, so that it can be shared or reloaded, without loading the view again. */
export const remember = (view, values) => history.replaceState(null, "", address(view, values));

export const card = (title, ...children) =>
  h("section.card", {}, title && h("h2", {}, title), children);
export const empty = (...children) => h("p.empty", {}, children);
export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);
export const button = (label, onclick, attributes) =>
  h("button", { type: "button", onclick, ...attributes }, label);
export const badge = (text, tone = text) => h("span.badge", { "data-tone": tone }, text);

export function select(name, options, chosen) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return h(
    "select",
    { name },
    pairs.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );
}

/** Create a box for errors. Its `attempt` runs some work and shows whatever that throws. */
export function alertBox() {
  const element = h("p.alert", { role: "alert" });
  const show = (error) => patch(element, error?.message);
  const attempt = (work) => (show(null), work().catch(show));
  return { element, show, attempt };
}

/**
 * Build a table. A column is [heading, function from row to cell, class]. Clicking a row follows
 * its first link.
 */
export function table(columns, rows, isChosen = () => false) {
  const follow = (event) => {
    if (!event.target.closest("a, input, button") && !String(getSelection())) {
      event.currentTarget.querySelector("a")?.click();
    }
  };
  const line = (row, at) =>
    h(
      "tr",
      { onclick: follow, "aria-current": isChosen(row, at) && "true" },
      columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row, at))),
    );
  return h(
    "div.scroll",
    {},
    h(
      "table",
      {},
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          columns.map(([heading, , kind]) => h("th", { class: kind }, heading)),
        ),
      ),
      h("tbody", {}, rows.map(line)),
    ),
  );
}

/** Show pairs of names and values side by side. */
export const facts = (pairs) =>
  h(
    "dl.facts",
    {},
    pairs
      .filter(Boolean)
      .map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );

export const rewardDict = (rewards) =>
  facts(Object.entries(rewards).map(([key, value]) => [key, exact(value)]));

export const failureNote = (failure) =>
  failure && h("p.alert", {}, [failure.kind, failure.message].filter(Boolean).join(": "));

export const heading = (title, ...rest) => h("div.heading", {}, h("h1", {}, title), rest);

/** Build the fields that choose an environment and one of its splits. */
export function envFields(envs, chosen = {}) {
  const env = select(
    "env",
    envs.map((each) => each.name),
    chosen.env,
  );
  const split = select("split", []);
  const described = () => envs.find((each) => each.name === env.value);
  const listSplits = () =>
    fill(
      split,
      described().splits.map((name) =>
        h("option", { value: name, selected: name === chosen.split }, name),
      ),
    );
  env.addEventListener("change", listSplits);
  listSplits();
  return { env, split, described, fields: [field("Environment", env), field("Split", split)] };
}
