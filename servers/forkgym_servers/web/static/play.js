// Lets the user play a task by hand or with the model, and fork it at any turn.

import { get } from "./api.js";
import { Branch, releaseAllBut } from "./branches.js";
import { fill, h } from "./dom.js";
import { exact } from "./format.js";
import { modelReply } from "./model_reply.js";
import { subagentsByTurn } from "./rollout.js";
import { message, transcript } from "./transcript.js";
import {
  alertBox,
  badge,
  button,
  card,
  empty,
  envFields,
  failureNote,
  field,
  heading,
  link,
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
let current, service, sendAs, working;

addEventListener("beforeunload", (event) => {
  if (draft.value.trim() || branches.some((branch) => branch.hasOwnWork)) event.preventDefault();
});
addEventListener("pagehide", () => releaseAllBut([]));

export async function playView({ values, signal, service: served }) {
  if (!(service = served))
    throw new Error("Playing needs environments. Start them with gym serve.");
  if (values.run) {
    while (working) await working;
    await busy(async () => begin(await replayed(values, signal)));
    if (!signal.aborted) remember("play");
  }
  show();
  return [
    heading("Play"),
    fill(controls, card(null, await taskForm(current?.task ?? {})), stage),
    alert.element,
  ];
}

async function replayed({ run, number, member = "0" }, signal) {
  const group = await get("page/group", { run, number }, signal);
  const rollout = /^\d+$/.test(member) && group.rollouts[Number(member)];
  if (!rollout)
    throw new Error(
      `This group has no member ${member}. Its members are 0 to ${group.rollouts.length - 1}.`,
    );
  const prefixTurns = group.prefix_turns ?? 0;
  return Branch.stored({ place: { run, number, member }, rollout, prefixTurns });
}

/** Do some work with the controls disabled. Whatever is asked for in the meantime is ignored. */
function busy(work) {
  if (working) return working;
  controls.disabled = true;
  return (working = alert.attempt(work).then(() => {
    [working, controls.disabled] = [null, false];
    releaseAllBut(branches);
    show();
    (alert.element.textContent ? alert.element : stage.lastElementChild)?.scrollIntoView({
      block: "nearest",
    });
    draft.focus({ preventScroll: true });
  }));
}

/** Show a new episode beside the others. It replaces only one that was reset and never played. */
function begin(branch) {
  if (current?.isUnplayed && !branches.some(({ origin }) => origin?.number === current.number))
    branches.splice(branches.indexOf(current), 1);
  add(branch);
}

function add(branch) {
  const numbers = branches.flatMap(({ number, origin }) => [number, origin?.number ?? 0]);
  branch.number = Math.max(0, ...numbers) + 1;
  branches.push((current = branch));
}

function close(branch) {
  if (branch.hasOwnWork && !confirm(`Close branch ${branch.number}? Its turns are not stored.`))
    return;
  busy(async () => {
    const at = branches.indexOf(branch);
    branches.splice(at, 1);
    if (current === branch) current = branches[at] ?? branches.at(-1);
  });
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
    const chosen = { env: env.value, split: split.value, task_id: task.value };
    busy(async () => begin(await Branch.reset({ ...chosen, seed: Number(seed.value) })));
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
  const { state, task, source, stopped } = current;
  fill(
    stage,
    h("div.tabs.branches", {}, branches.map(tab)),
    card(
      [
        h("span", {}, task.task_id, h("span.hint", {}, ` · ${task.env} · seed ${task.seed}`)),
        source &&
          link(
            "group",
            { ...source.place, member: null, members: source.place.member },
            "Its rollout",
          ),
      ],
      current.turns.map(turnView(source && subagentsByTurn(source.rollout, source.prefixTurns))),
      stopped && h("p.notice", {}, `The replay did not end as the rollout did. ${stopped}`),
    ),
    card(
      null,
      failureNote(state.failure),
      state.scored && scores(),
      current.unanswered
        ? unansweredAction()
        : current.isOver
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

function tab(branch) {
  const { number, origin, state, task } = branch;
  const isMixed = branches.some((other) => other.task.task_id !== task.task_id);
  const title = [
    `Branch ${number}`,
    isMixed && task.task_id,
    origin && `from ${origin.number} at turn ${origin.turn}`,
    state.scored && `reward ${exact(state.reward)}`,
  ];
  return h(
    "span.branch",
    {},
    button(title.filter(Boolean).join(" · "), () => ((current = branch), show()), {
      "aria-pressed": String(branch === current),
    }),
    button("×", () => close(branch), { "aria-label": `Close branch ${number}`, title: "Close" }),
  );
}

const turnView = (subagents) => (played, turn, all) => {
  const { action, state, before, isStored } = played;
  const mover = all[turn - 1]?.state.player;
  const isGiven = isStored && turn <= current.source.prefixTurns;
  const fork = () => busy(async () => add(await current.fork(turn)));
  return [
    action &&
      message(
        action,
        mover && h("span", {}, mover),
        isGiven && badge("given, not sampled", "given"),
        state.turn_reward != null && h("span.figure", {}, `reward ${exact(state.turn_reward)}`),
      ),
    isStored && subagents(turn),
    state.observation.map((each) =>
      message(
        each,
        each.role === "assistant" && badge("part of the prompt", "given"),
        state.player && h("span.hint", {}, `to ${each.role === "tool" ? mover : state.player}`),
      ),
    ),
    before && [
      h(
        "p.notice",
        {},
        "This turn was replayed, and its observation is not the one that it had before.",
      ),
      h("details.aside", {}, h("summary", {}, "The earlier observation"), transcript(before)),
    ],
    h(
      "div.turn",
      {},
      h("span.hint", {}, `turn ${turn}`),
      !(current.isOver && turn === all.length - 1) &&
        button("Fork here", fork, { "aria-label": `Fork at turn ${turn}` }),
    ),
  ];
};

/** Show the episode's rewards, and beside them the stored ones if a whole replay got others. */
function scores() {
  const { state, source, origin, hasOwnWork } = current;
  const stored = !origin && !hasOwnWork && !source?.rollout.failure && source?.rollout.rewards;
  const changed = Object.entries(stored || {}).filter(([key, was]) => was !== state.rewards[key]);
  const listed = changed.map(([key, was]) => `${key} ${exact(was)}`).join(", ");
  return [
    rewardDict({ reward: state.reward, ...state.rewards }),
    listed && h("p.notice", {}, `The stored rollout has other rewards: ${listed}.`),
  ];
}

function unansweredAction() {
  const settle = async () => {
    const { content, tool_calls: calls } = current.unanswered;
    await current.step(current.unanswered);
    if (draft.value === (calls?.[0].function.arguments ?? content)) draft.value = "";
  };
  return [
    message(current.unanswered),
    h(
      "p.notice",
      {},
      "The reply to this action was lost, so it may have run. Asking again never runs it twice.",
    ),
    button("Ask again", () => busy(settle), { class: "primary" }),
  ];
}

function actionForm() {
  const tools =
    current.state.tools ?? service.envs.find(({ name }) => name === current.task.env).tools;
  const kind = select(
    "tool",
    [["", "text"], ...tools.map((tool) => [tool.function.name, `a call of ${tool.function.name}`])],
    sendAs,
  );
  const parameters = () =>
    tools.find((each) => each.function.name === kind.value)?.function.parameters?.properties ?? {};
  const hint = () => {
    const who = current.state.player ? `The action of ${current.state.player}` : "Your action";
    draft.placeholder = kind.value
      ? `Its arguments as JSON: ${JSON.stringify(parameters())}`
      : `${who}. Ctrl+Enter sends it.`;
  };
  kind.addEventListener("change", () => ((sendAs = kind.value), hint()));
  hint();
  const send = () =>
    busy(async () => {
      const call = {
        id: `call_${current.state.turn}`,
        type: "function",
        function: { name: kind.value, arguments: draft.value.trim() ? draft.value : "{}" },
      };
      await current.step(
        kind.value
          ? { role: "assistant", content: "", tool_calls: [call] }
          : { role: "assistant", content: draft.value },
      );
      draft.value = "";
    });
  // The box is empty after each step, so a second press would play an action that nobody wrote.
  draft.onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey) && draft.value.trim()) send();
  };
  const step = () => {
    const needsNoText = kind.value && !Object.keys(parameters()).length;
    if (draft.value.trim() || needsNoText || confirm("Send an empty action?")) send();
  };
  const letModelAct = async () => current.step(await modelReply(service, current.messages, tools));
  return [
    draft,
    h(
      "div.controls",
      {},
      tools.length > 0 && field("Send as", kind),
      button("Step", step, { class: "primary" }),
      service.has_model && button("Let the model act", () => busy(letModelAct)),
      button("Score now", () => busy(() => current.score())),
    ),
  ];
}
