// Shows the rollouts of a group, either one at a time or side by side.

import { get } from "./api.js";
import { centre, fill, h, whenShown } from "./dom.js";
import { count, duration, exact, number } from "./format.js";
import { code } from "./highlight.js";
import { tokenView } from "./tokens.js";
import { transcript, turns } from "./transcript.js";
import {
  address,
  alertBox,
  badge,
  button,
  card,
  empty,
  facts,
  failureNote,
  heading,
  link,
  remember,
  rewardDict,
  table,
} from "./widgets.js";

export const about = (group) =>
  h(
    "span.hint",
    {},
    `${group.env} · ${group.split}${group.seed == null ? "" : ` · seed ${group.seed}`}`,
  );

export async function groupView({ values, signal, service }) {
  const place = { run: values.run, number: values.number };
  const group = await get("page/group", place, signal);
  const chosen = new Set(
    (values.members ?? "0")
      .split(",")
      .map(Number)
      .filter((member) => group.rollouts[member]),
  );
  const [modes, reading] = [h("div.tabs"), h("div")];
  const alert = alertBox();
  let [mode, edition] = [values.mode, 0];

  async function show() {
    const [members, own] = [[...chosen].sort((a, b) => a - b), ++edition];
    remember("group", { ...place, members: members.join(), mode });
    fill(
      modes,
      [
        ["Transcript", undefined],
        ["Tokens", "tokens"],
      ].map(([label, value]) =>
        button(label, () => ((mode = value), alert.attempt(show)), {
          "aria-pressed": String(mode === value),
        }),
      ),
    );
    list.querySelectorAll("input").forEach((box, member) => {
      box.closest("tr").ariaCurrent = (box.checked = chosen.has(member)) ? "true" : null;
    });
    const rollouts = members.map((member) => group.rollouts[member]);
    const shared = mode || members.length < 2 ? 0 : sharedLength(rollouts);
    const bodies = mode
      ? (
          await Promise.all(
            members.map((member) => get("page/tokens", { ...place, member }, signal)),
          )
        ).map(tokenView)
      : rollouts.map(({ messages }) =>
          transcript(messages.slice(shared), turns(messages.slice(0, shared))),
        );
    if (own !== edition) return;
    const replay = (member) =>
      service?.envs.some(({ name }) => name === group.env) &&
      !group.rollouts[member].agents &&
      link("play", { ...place, member }, "Replay in Play");
    fill(
      reading,
      shared > 0 &&
        h(
          "details.card",
          {},
          h(
            "summary",
            {},
            `They share their first ${shared === 1 ? "message" : `${shared} messages`}`,
          ),
          transcript(rollouts[0].messages.slice(0, shared)),
        ),
      members.length
        ? h(
            "div.columns",
            {},
            members.map((member, at) =>
              card([`Member ${member}`, replay(member)], outcome(rollouts[at]), bodies[at]),
            ),
          )
        : card(null, empty("Tick a member to read it.")),
    );
  }

  const tick = (member) =>
    h("input", {
      type: "checkbox",
      "aria-label": `Compare member ${member}`,
      onchange: () => {
        if (!chosen.delete(member)) chosen.add(member);
        alert.attempt(show);
      },
    });
  const only = (member) =>
    h(
      "a",
      {
        href: address("group", { ...place, members: member }),
        onclick: (event) => {
          event.preventDefault();
          chosen.clear();
          chosen.add(member);
          alert.attempt(show);
        },
      },
      `Member ${member}`,
    );
  const list = table(
    [
      ["Compare", (_, member) => tick(member)],
      ["Rollout", (_, member) => only(member)],
      ["Reward", (rollout) => exact(rollout.failure ? null : rollout.reward), "number strong"],
      ["Advantage", (rollout) => number(rollout.advantage), "number"],
      ["Stop reason", (rollout) => badge(rollout.stop_reason)],
      ["Turns", (rollout) => count(turns(rollout.messages)), "number"],
      ["Model", (rollout) => duration(rollout.timings?.model), "number"],
      ["Environment", (rollout) => duration(rollout.timings?.environment), "number"],
    ],
    group.rollouts,
  );
  list.classList.add("short");
  await show();
  whenShown(list, () => centre(list, list.querySelector("[aria-current]")));
  return [
    heading(
      group.task_id,
      about(group),
      h("span.grow"),
      group.tree && link("tree", place, "Show its tree"),
      link("run", { run: values.run }, "Its run"),
    ),
    card(null, list),
    alert.element,
    modes,
    reading,
  ];
}

function sharedLength([first, ...others]) {
  const differs = (message, at) =>
    others.some((other) => JSON.stringify(other.messages[at]) !== JSON.stringify(message));
  const at = first.messages.findIndex(differs);
  return at < 0 ? first.messages.length : at;
}

export function outcome(rollout) {
  const { failure, timings = {}, incidents = {}, info = {}, tokens } = rollout;
  return h(
    "div.outcome",
    {},
    failureNote(failure),
    !failure && rewardDict({ reward: rollout.reward, ...rollout.rewards }),
    facts([
      ["stop reason", badge(rollout.stop_reason)],
      ...Object.entries(timings).map(([name, seconds]) => [name, duration(seconds)]),
      ...Object.entries(incidents).map(([name, times]) => [name, count(times)]),
      ...Object.entries(tokens ?? {}).map(([name, length]) => [`${name} tokens`, count(length)]),
    ]),
    Object.keys(info).length > 0 &&
      h("details", {}, h("summary", {}, "info"), code(JSON.stringify(info, null, 2), "json")),
    turnRewards(rollout),
    (rollout.agents ?? []).map(agentDetails),
  );
}

function turnRewards({ turns: steps = [] }) {
  const rewarded = steps
    .map(({ agent, reward }, at) => [`turn ${at + 1}, by ${agent}`, reward])
    .filter(([, reward]) => reward !== null);
  if (!rewarded.length) return null;
  const list = rewardDict(Object.fromEntries(rewarded));
  return h("details", {}, h("summary", {}, "turn rewards"), list);
}

/** Show one agent. Its conversations may be long, so they are rendered when they are opened. */
function agentDetails({ name, parent, role, reward, advantage, messages, earlier_conversations }) {
  const body = h("div", {});
  const title = `${name} (${role}${parent ? `, started by ${parent}` : ""})`;
  const details = h("details.agent", {}, h("summary", {}, title), body);
  const show = () =>
    fill(
      body,
      rewardDict(reward === null ? { advantage } : { reward, advantage }),
      [...earlier_conversations, messages].map((each, at, all) => [
        all.length > 1 && h("p.hint", {}, `conversation ${at + 1} of ${all.length}`),
        transcript(each),
      ]),
    );
  details.addEventListener("toggle", show, { once: true });
  return details;
}
