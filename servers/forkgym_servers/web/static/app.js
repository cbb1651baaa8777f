// Shows the view that the address names, as in #rollouts?run=7f3a&task=ten.

import { get, hasKey, setKey } from "./api.js";
import { fill, h } from "./dom.js";
import { groupView } from "./group.js";
import { patch } from "./patch.js";
import { playView } from "./play.js";
import { rolloutsView } from "./rollouts.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";
import { treesView, treeView } from "./trees.js";
import { button, card, empty, field, link } from "./widgets.js";

const VIEWS = new Map([
  ["runs", [runsView, "Runs"]],
  ["run", [runView, "Runs"]],
  ["rollouts", [rolloutsView, "Rollouts"]],
  ["group", [groupView, "Rollouts"]],
  ["trees", [treesView, "Trees"]],
  ["tree", [treeView, "Trees"]],
  ["play", [playView, "Play"]],
]);
const main = document.querySelector("main");
// Scroll positions are kept by address, so that Back returns to the row that was clicked.
const scrolled = new Map();
let current = new AbortController();
let service; // This is null under `gym view`, which has no service.

async function show() {
  current.abort();
  const { signal } = (current = new AbortController());
  const [, name, search] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const [view, tab] = VIEWS.get(name) ?? VIEWS.get("runs");
  const values = Object.fromEntries(new URLSearchParams(search));
  main.ariaBusy = "true";
  let content;
  try {
    if (service === undefined) service = await get("page/service", {}, signal);
    showTabs(tab, values.run);
    content = await view({ values, signal, service });
  } catch (error) {
    content = [
      h("p.alert", { role: "alert" }, error.message),
      empty(button("Try again", show), " ", link("runs", {}, "Back to the runs")),
    ];
  }
  if (signal.aborted) return;
  if (service !== undefined) showTabs(tab, values.run); // The view may have chosen a run.
  const focused = document.activeElement?.name;
  fill(main, content).ariaBusy = "false";
  if (focused) document.getElementsByName(focused)[0]?.focus();
  else scrollTo(0, scrolled.get(location.href) ?? 0);
}

function showTabs(chosen, run) {
  document.title = `${chosen} · forkgym`;
  patch(
    document.querySelector("nav"),
    ["Runs", "Rollouts", "Trees", ...(service ? ["Play"] : [])].map((tab) => {
      const anchor = link(
        tab.toLowerCase(),
        { run: ["Rollouts", "Trees"].includes(tab) ? run : null },
        tab,
      );
      if (tab === chosen) anchor.ariaCurrent = "page";
      return anchor;
    }),
  );
}

function askForKey() {
  current.abort();
  const input = h("input", {
    type: "password",
    required: true,
    pattern: "[ -~]+",
    autocomplete: "off",
  });
  const onsubmit = (event) => (event.preventDefault(), setKey(input.value.trim()), show());
  fill(
    main,
    h(
      "div.narrow",
      {},
      card(
        "This service needs its API key",
        hasKey() && h("p.alert", { role: "alert" }, "That key was refused."),
        h("form.controls", { onsubmit }, field("API key", input), h("button.primary", {}, "Open")),
        h("p.hint", {}, "It is kept until you close this tab."),
      ),
    ),
  ).ariaBusy = "false";
  input.focus();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", ({ oldURL }) => (scrolled.set(oldURL, scrollY), show()));
addEventListener("keyneeded", askForKey);
show();
