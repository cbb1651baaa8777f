// Lets the user play a task by hand or with the model, and fork it at any turn.

import { get, post } from "./api.js";
import { Branch, releaseAll } from "./branches.js";
import { fill, h } from "./dom.js";
import { exact } from "./format.js";
import { envFields } from "./runs.js";
import { message, transcript } from "./transcript.js";
import {
  alertBox,
  badge,
  button,
  card,
  empty,
  failureNote,
  field,
  heading,
  remember,
  rewardDict,
  select,
} from "./widgets.js";

// This state outlives the view, so that switching tabs loses no episode.
const branches = [];
const draft = h("textarea", { rows: 5, spellcheck: "false", "aria-label": "Action" });
const stage = h("div");
const controls = h("fieldset");
const alert = alertBox();
let current, service, sendAs;

export async function playView({ values, signal, service: served }) {
  if (!(service = served))
    throw new Error("Playing needs environments. Start them with gym serve.");
  if (values.run) {
    const group = await get("page/group", { run: values.run, number: values.number }, signal);
    const task = { env: group.env, split: group.split, task_id: group.task_id, seed: group.seed };
    remember("play");
    await busy(() =>
      begin(() => Branch.replayed(task, turnsOf(group.rollouts[values.member].messages))),
    );
  }
  show();
  return [
    heading("Play"),
    fill(controls, card(null, await taskForm(current?.task ?? {})), stage),
    alert.element,
  ];
}

function turnsOf(messages) {
  const turns = [{ observation: [] }];
  for (const each of messages) {
    if (each.role === "assistant") turns.push({ action: each, observation: [] });
    else turns.at(-1).observation.push(each);
  }
  return turns;
}

async function busy(work) {
  controls.disabled = true;
  await alert.attempt(work);
  controls.disabled = false;
  show();
  (alert.element.textContent ? alert.element : stage.lastElementChild)?.scrollIntoView({
    block: "nearest",
  });
  draft.focus({ preventScroll: true });
}

async function begin(open) {
  releaseAll();
  [branches.length, current] = [0, null];
  branches.push((current = await open()));
}

async function taskForm(last) {
  const { env, split, fields } = envFields(service.envs, last);
  const known = h("datalist", { id: "tasks" });
  const task = h("input", { list: "tasks", required: true, autocomplete: "off" });
  const seed = h("input", { type: "number", min: 0, value: last.seed ?? 0 });
  async function listTasks(chosen) {
    const asked = [env.value, split.value].join();
    const { tasks } = await get(`v1/envs/${encodeURIComponent(env.value)}/tasks`, {
      split: split.value,
    });
    if (asked !== [env.value, split.value].join()) return;
    fill(
      known,
      tasks.map(({ id }) => h("option", { value: id })),
    );
    task.value = chosen ?? tasks[0]?.id ?? "";
  }
  for (const picker of [env, split])
    picker.addEventListener("change", () => alert.attempt(() => listTasks()));
  await listTasks(last.task_id).catch(alert.show);
  const onsubmit = (event) => {
    event.preventDefault();
    busy(() =>
      begin(() =>
        Branch.reset({
          env: env.value,
          split: split.value,
          task_id: task.value,
          seed: Number(seed.value),
        }),
      ),
    );
  };
  return h(
    "form.controls",
    { onsubmit },
    fields,
    field("Task", task),
    known,
    field("Seed", seed),
    h("button.primary", {}, "Reset"),
  );
}

function show() {
  if (!current) return fill(stage, card(null, empty("Pick a task and reset it.")));
  const { state, turns } = current;
  const forkAt = (turn) =>
    button(
      "Fork here",
      () => busy(async () => branches.push((current = await current.fork(turn)))),
      { "aria-label": `Fork at turn ${turn}` },
    );
  fill(
    stage,
    h(
      "div.tabs.branches",
      {},
      branches.map((branch) =>
        button(title(branch), () => ((current = branch), show()), {
          "aria-pressed": String(branch === current),
        }),
      ),
    ),
    card(
      null,
      turns.map(({ action, observation, differs }, turn) => [
        action && message(action),
        transcript(observation),
        differs &&
          h(
            "p.notice",
            {},
            "This turn was replayed, and its observation is not the one that it had before.",
          ),
        h(
          "div.turn",
          {},
          h("span.hint", {}, `turn ${turn}`),
          !(current.isOver && turn === state.turn) && forkAt(turn),
        ),
      ]),
    ),
    card(
      null,
      failureNote(state.failure),
      state.scored && rewardDict({ reward: state.reward, ...state.rewards }),
      current.isOver
        ? h(
            "p",
            {},
            badge(state.stop_reason),
            " The episode has ended. Fork an earlier turn to try something else.",
          )
        : actionForm(),
    ),
  );
}

function title(branch) {
  const { origin, state } = branch;
  const from = origin
    ? ` · from ${branches.indexOf(origin.parent) + 1} at turn ${origin.turn}`
    : "";
  return `Branch ${branches.indexOf(branch) + 1}${from}${state.scored ? ` · reward ${exact(state.reward)}` : ""}`;
}

function actionForm() {
  const tools =
    current.state.tools ?? service.envs.find(({ name }) => name === current.task.env).tools;
  const kind = select(
    "tool",
    [["", "text"], ...tools.map((tool) => [tool.function.name, `a call of ${tool.function.name}`])],
    sendAs,
  );
  const hint = () => {
    const tool = tools.find((each) => each.function.name === kind.value);
    draft.placeholder = tool
      ? `Its arguments as JSON: ${JSON.stringify(tool.function.parameters?.properties ?? {})}`
      : "Your action. Ctrl+Enter sends it.";
  };
  kind.addEventListener("change", () => ((sendAs = kind.value), hint()));
  hint();
  const send = () =>
    busy(async () => {
      const call = {
        id: `call_${current.state.turn}`,
        type: "function",
        function: { name: kind.value, arguments: draft.value || "{}" },
      };
      await current.step(
        kind.value
          ? { role: "assistant", content: "", tool_calls: [call] }
          : { role: "assistant", content: draft.value },
      );
      draft.value = "";
    });
  draft.onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && send();
  return [
    draft,
    h(
      "div.controls",
      {},
      tools.length > 0 && field("Send as", kind),
      button("Step", send, { class: "primary" }),
      service.has_model &&
        button("Let the model act", () => busy(async () => current.step(await modelReply(tools)))),
      button("Score now", () => busy(() => current.score())),
    ),
  ];
}

async function modelReply(tools) {
  const [{ id: model }] = (await get("v1/models")).data;
  const settings = Object.entries({ ...service.sampling, tools }).filter(
    ([, value]) => typeof value === "number" || Object.keys(value ?? {}).length,
  );
  const { choices } = await post("v1/chat/completions", {
    model,
    messages: service.is_hosted ? asTheyCame(current.messages) : current.messages,
    ...Object.fromEntries(settings),
  });
  const { content, refusal, tool_calls, reasoning_content, reasoning } = choices[0].message;
  const action = {
    role: "assistant",
    content: content ?? refusal ?? "",
    tool_calls: tool_calls?.length ? tool_calls : undefined,
    reasoning_content: reasoning_content ?? reasoning ?? undefined,
  };
  answers.set(action, choices[0].message);
  return action;
}

/** This holds the provider's own message for each action that the model took. */
const answers = new WeakMap();
const NOT_SENT = ["content", "tool_calls", "refusal", "annotations", "audio", "function_call"];

/** A hosted model gets its messages back as in a run. See engines/provider_fields.py. */
function asTheyCame(messages) {
  let hasCalled = false;
  return messages.map((message) => {
    const { reasoning_content: _, ...plain } = message;
    hasCalled ||= Boolean(message.tool_calls);
    const leftOut = hasCalled ? NOT_SENT : [...NOT_SENT, "reasoning_content", "reasoning"];
    const own = Object.entries(answers.get(message) ?? {}).filter(
      ([name, value]) => value !== null && !leftOut.includes(name),
    );
    if (message.tool_calls) plain.content ||= null;
    return { ...Object.fromEntries(own), ...plain };
  });
}
