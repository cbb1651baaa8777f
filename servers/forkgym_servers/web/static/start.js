// Shows the form that starts a run, on one environment or on a mix of several.

import { postOnce } from "./api.js";
import { h } from "./dom.js";
import { alertBox, button, envFields, field, go, select } from "./widgets.js";

const NUMBERS = {
  limit: "Tasks",
  group_size: "Group size",
  max_turns: "Max turns",
  max_tokens: "Max tokens",
};
const PER_ENVIRONMENT = ["env", "split", "weight"];

export function startForm(service) {
  const alert = alertBox();
  const sources = sourceRows(service.envs);
  const more = h("input", { placeholder: '{"epochs": 2}', spellcheck: "false" });
  const submit = h("button.primary", {}, "Start");
  const form = h(
    "form.controls",
    {},
    sources.element,
    field("Policy", select("policy", service.has_model ? ["model", "reference"] : ["reference"])),
    service.agents.length > 0 &&
      field("Agent", select("agent", [["", "default"], "builtin", ...service.agents])),
    field("Sampler", select("sampler", [["", "default"], "linear", "mcts", "tree", "threads"])),
    Object.entries(NUMBERS).map(([name, label]) =>
      field(
        label,
        h("input", {
          name,
          type: "number",
          min: 1,
          placeholder: name === "limit" ? "all" : "default",
        }),
      ),
    ),
    h("div.grow", {}, field("Other settings, as JSON", more)),
    submit,
  );

  async function start() {
    const others = parsed(more.value);
    const given = [...new FormData(form)]
      .filter(([name, value]) => value && !PER_ENVIRONMENT.includes(name))
      .map(([name, value]) => [name, name in NUMBERS ? Number(value) : value]);
    const source = "env" in others || "mix" in others ? {} : sources.settings();
    // The user's JSON is merged as text, since parsing would round a long integer.
    const members = [JSON.stringify({ ...source, ...Object.fromEntries(given) }), more.value]
      .map((object) => object.trim().slice(1, -1).trim())
      .filter(Boolean);
    go("run", { run: (await postOnce("v1/runs", `{${members.join()}}`)).run_id });
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    submit.disabled = true;
    await alert.attempt(start);
    submit.disabled = false;
  });
  return [form, alert.element];
}

/** Build one row of fields for each environment. `settings` reads them as `env` or as `mix`. */
function sourceRows(envs) {
  const rows = new Set();
  const element = h("div.sources");
  const adder = button("Mix in another", add);

  function add() {
    const { env, split, fields } = envFields(envs, { env: envs[rows.size % envs.length].name });
    const weight = h("input", { name: "weight", type: "number", min: 0, step: "any" });
    weight.placeholder = "by size";
    const remove = () => (rows.delete(row), line.remove(), arrange());
    const ofMix = h("div.controls.of-mix", {}, field("Weight", weight), button("Remove", remove));
    const [row, line] = [{ env, split, weight }, h("div.controls", {}, fields, ofMix)];
    rows.add(row);
    element.append(line);
    arrange();
  }

  function arrange() {
    for (const { weight } of rows) weight.disabled = rows.size === 1;
    element.lastChild.append(adder);
  }

  function settings() {
    const mix = [...rows].map(({ env, split, weight }) => ({
      env: env.value,
      split: split.value,
      weight: weight.value && !weight.disabled ? Number(weight.value) : undefined,
    }));
    return mix.length > 1 ? { mix } : mix[0];
  }

  add();
  return { element, settings };
}

function parsed(text) {
  let others;
  try {
    others = JSON.parse(text.trim() || "{}");
  } catch (error) {
    throw new Error(`The other settings are not valid JSON: ${error.message}`);
  }
  if (typeof others !== "object" || !others || Array.isArray(others)) {
    throw new Error('The other settings must be an object, such as {"epochs": 2}.');
  }
  return others;
}
