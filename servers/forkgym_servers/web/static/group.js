// Shows the rollouts of a group, either one at a time or side by side.

import { get } from "./api.js";
import { centre, fill, h, whenShown } from "./dom.js";
import { count, duration, exact, number } from "./format.js";
import { outcome } from "./outcome.js";
import { conversations, sharedOpening } from "./rollout.js";
import { isGame, isOutside, turnCount } from "./rollout_turns.js";
import { tokenView } from "./tokens.js";
import {
  address,
  alertBox,
  badge,
  button,
  card,
  empty,
  heading,
  link,
  remember,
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
  const asked = (values.members ?? "").split(",").filter(Boolean);
  const exists = (member) => /^\d+$/.test(member) && Number(member) < group.rollouts.length;
  const absent = asked.filter((member) => !exists(member));
  const chosen = new Set(asked.filter(exists).map(Number));
  if (!chosen.size && exists("0")) chosen.add(0);
  const prefixTurns = group.prefix_turns ?? 0;
  const [modes, reading] = [h("div.tabs"), h("div")];
  const alert = alertBox();
  let [mode, edition] = [values.mode === "tokens" ? "tokens" : undefined, 0];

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
    const bodies = await Promise.all(members.map((member) => body(member, shared)));
    if (own !== edition) return;
    const replay = (member) =>
      service?.envs.some(({ name }) => name === group.env) &&
      !isOutside(group.rollouts[member]) &&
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
          sharedOpening(rollouts[0], prefixTurns, shared),
        ),
      members.length
        ? h(
            "div.columns",
            {},
            members.map((member, at) => card([`Member ${member}`, replay(member)], bodies[at])),
          )
        : card(null, empty("Tick a member to read it.")),
    );
  }

  async function body(member, shared) {
    const [rollout, where] = [group.rollouts[member], { ...place, member }];
    const [advantages, sequences] = await Promise.all([
      rollout.turns?.some(({ spans }) => spans.length) ? get("page/advantages", where, signal) : [],
      mode && get("page/tokens", where, signal),
    ]);
    const figures = { prefixTurns, advantages };
    return [
      outcome(rollout, figures),
      mode ? tokenView(sequences, rollout) : conversations(rollout, figures, shared),
    ];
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
      ["Reward", (rollout) => scored(rollout, rollout.env_reward), "number strong"],
      ...(group.rollouts.some((rollout) => rollout.env_reward != null)
        ? [["Shaped reward", (rollout) => scored(rollout), "number"]]
        : []),
      ["Advantage", (rollout) => number(rollout.advantage), "number"],
      ["Stop reason", (rollout) => [badge(rollout.stop_reason), rollout.masked && badge("masked")]],
      [
        prefixTurns ? "Sampled turns" : "Turns",
        (rollout) => count(turnCount(rollout, prefixTurns)),
        "number",
      ],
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
    absent.length > 0 &&
      h(
        "p.notice",
        {},
        `This group has no member ${absent.join(" or ")}. `,
        `Its members are 0 to ${group.rollouts.length - 1}.`,
      ),
    card(null, list, groupNotes(group)),
    alert.element,
    modes,
    reading,
  ];
}

const scored = (rollout, reward) => exact(rollout.failure ? null : (reward ?? rollout.reward));

/** Say what the run's settings did to this group. */
function groupNotes({ prefix_turns: given, shaping = {}, teacher }) {
  const weights = Object.entries(shaping.reward_weights ?? {});
  const sum = weights.map(([key, weight]) => `${exact(weight)} × ${key}`).join(", ");
  const penalty = shaping.length_penalty;
  return [
    given &&
      `This group started from the middle. The first ${given === 1 ? "turn" : `${given} turns`} ` +
        "of each rollout came from a known good trajectory, as context that is not trained on.",
    (sum || penalty) &&
      "The advantages come from the shaped reward, which " +
        [sum && `weighs ${sum}`, penalty && `loses ${exact(penalty)} for each sampled token`]
          .filter(Boolean)
          .join(", and ") +
        ".",
    teacher && `The teacher ${teacher.name} scored the sampled tokens, as Tokens shows.`,
  ]
    .filter(Boolean)
    .map((note) => h("p.hint", {}, note));
}

/** Count the first messages that all share. Those in which sub-agents worked are each one's own. */
function sharedLength([first, ...others]) {
  if ([first, ...others].some(isGame)) return 0;
  const hasAgents = [first, ...others].some(({ agents }) => agents?.length > 1);
  const differs = (message, at) =>
    (hasAgents && message.role === "assistant") ||
    others.some((other) => JSON.stringify(other.messages[at]) !== JSON.stringify(message));
  const at = first.messages.findIndex(differs);
  return at < 0 ? first.messages.length : at;
}
