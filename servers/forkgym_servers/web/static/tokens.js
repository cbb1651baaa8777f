// Shows a rollout's sequences token by token: which tokens are trained, and how likely each was.

import { fill, h } from "./dom.js";
import { count, number } from "./format.js";
import { image } from "./images.js";
import { visible } from "./terminal.js";
import { button, empty } from "./widgets.js";

const CONTEXT = 300;
const BLOCK = 400; // Only the blocks in view are laid out, or 40,000 tokens would take seconds.

const LOGPROB_EDGES = [-0.05, -0.3, -1, -2, -4]; // Each shade begins below one of these.
const signed = (edges) => ({
  shade: (value) => {
    const size = edges.filter((edge) => Math.abs(value) > edge).length;
    return size ? `${value > 0 ? "above" : "below"}${size}` : "level";
  },
  legend: [
    ...edges.map((edge, at) => [`below${at + 1}`, `< ${-edge}`]).reverse(),
    ["level", "0"],
    ...edges.map((edge, at) => [`above${at + 1}`, `> ${edge}`]),
  ],
});

/** Tokens can be coloured by each of these values, if some sequence has the list that it `needs`. */
const COLOURINGS = [
  {
    name: "logprob",
    needs: "logprobs",
    value: (own, at) => own.logprobs[at],
    shade: (logprob) => `shade${LOGPROB_EDGES.filter((edge) => logprob < edge).length}`,
    legend: ["0", ...LOGPROB_EDGES.map((edge) => `< ${edge}`)].map((text, at) => [
      `shade${at}`,
      text,
    ]),
  },
  {
    name: "advantage",
    needs: "advantages",
    value: (own, at, rollout) => own.advantages?.[at] ?? rollout.advantage,
    ...signed([0, 0.3, 1]),
  },
  {
    name: "teacher's logprob minus the policy's",
    needs: "teacher_logprobs",
    value: (own, at) => own.teacher_logprobs?.[at] - own.logprobs[at],
    ...signed([0.1, 0.5, 2]),
  },
];

export function tokenView(sequences, rollout) {
  if (!sequences.length)
    return empty(
      "This rollout has no tokens: a hosted model or the reference played it, or it failed first.",
    );
  const offered = COLOURINGS.filter(({ needs }) => sequences.some((each) => each[needs]));
  const element = h("div");
  const show = (colouring) =>
    fill(
      element,
      offered.length > 1 &&
        h(
          "div.tabs.colourings",
          {},
          h("span.hint", {}, "Colour by"),
          offered.map((each) =>
            button(each.name, () => show(each), { "aria-pressed": String(each === colouring) }),
          ),
        ),
      legend(colouring, rollout),
      !sequences[0].texts &&
        h(
          "p.notice",
          {},
          sequences[0].damage ??
            "These are ids. For their text, give gym view the model as --tokenizer.",
        ),
      sequences.map((each, at) => {
        const agent = rollout.agents?.length > 1 ? `, by ${each.agent}` : "";
        const name = sequences.length > 1 ? `Sequence ${at + 1}${agent}: ` : "";
        const shade = (place) => colouring.shade(colouring.value(each, place, rollout));
        return sequence(each, name, shade, rollout.masked);
      }),
    );
  return show(COLOURINGS[0]);
}

const legend = (colouring, { masked }) =>
  h(
    "p.legend",
    {},
    h("span.context", {}, "not trained"),
    masked
      ? h("span.token.masked", {}, "sampled, but masked")
      : [
          `trained, by ${colouring.name}`,
          h(
            "span",
            {},
            colouring.legend.map(([shade, text]) => h(`span.token.${shade}`, {}, ` ${text} `)),
          ),
        ],
  );

/** Flag each sampled token. A masked rollout has no loss mask, but keeps its tokens' versions. */
function sampledFlags({ loss_mask: mask, policy_versions: spans }, isMasked) {
  if (!isMasked) return mask;
  const flags = [...mask];
  for (const { start, end } of spans ?? []) flags.fill(1, start, end);
  return flags;
}

function sequence(own, name, shade, isMasked) {
  const [ids, mask] = [own.token_ids, sampledFlags(own, isMasked)];
  const textOf = (at) => visible(own.texts?.[at] ?? `${ids[at]} `);
  const spelled = (start, end) =>
    ids
      .slice(start, end)
      .map((_, at) => textOf(start + at))
      .join("");
  const blocks = [[]];
  for (let at = 0; at < ids.length;) {
    const { length } = blocks.at(-1);
    if (length > 10 * BLOCK || (length > BLOCK && textOf(at - 1).endsWith("\n"))) blocks.push([]);
    const parts = blocks.at(-1);
    if (mask[at]) {
      parts.push(
        h(
          `span.token.${isMasked ? "masked" : shade(at)}`,
          { "data-at": at },
          textOf(at).replaceAll("\n", "↵\n") || "·",
        ),
      );
      at++;
      continue;
    }
    const [start, next] = [at, mask.indexOf(1, at)];
    const end = next < 0 ? ids.length : next;
    const shown = own.images?.find(
      (each) => start <= each.start && each.start < each.end && each.end <= end,
    );
    if (shown?.start !== start) parts.push(context(spelled, start, shown?.start ?? end));
    if (shown) parts.push(folded(spelled, shown));
    at = shown?.end ?? end;
  }
  const onmouseover = ({ target }) => {
    if (target.dataset.at) target.title = describe(own, Number(target.dataset.at));
  };
  return h(
    "section.sequence",
    {},
    h("h3", {}, name, summary(own)),
    h(
      "pre.tokens",
      { onmouseover },
      blocks.map((parts) => h("div", {}, parts)),
    ),
  );
}

function summary({ loss_mask: mask, logprobs, teacher_logprobs: teacher }) {
  const trained = mask.filter(Boolean).length;
  const mean = (values) =>
    number(values.reduce((sum, value, at) => sum + (mask[at] ? value : 0), 0) / trained);
  return [
    `${count(trained)} of ${count(mask.length)} tokens are trained`,
    trained > 0 && `, with a mean logprob of ${mean(logprobs)}`,
    trained > 0 && teacher != null && ` (${mean(teacher)} for the teacher)`,
  ];
}

function context(spelled, start, end) {
  if (end - start < 3 * CONTEXT) return h("span.context", {}, spelled(start, end));
  const more = button(
    `Show ${count(end - start - CONTEXT)} more tokens`,
    () => fill(element, spelled(start, end)),
    { class: "more" },
  );
  const element = h(
    "span.context",
    {},
    spelled(start, start + CONTEXT / 2),
    more,
    spelled(end - CONTEXT / 2, end),
  );
  return element;
}

/** Show an image in place of its tokens, which a click unfolds. */
function folded(spelled, { start, end, url }) {
  const more = button(
    `Show ${count(end - start)} image tokens`,
    () => more.replaceWith(h("span.context", {}, spelled(start, end))),
    { class: "more" },
  );
  return h("span.image", {}, image(url), more);
}

function describe(sequence, at) {
  const { token_ids, logprobs, policy_versions = [], constrained, advantages, weights } = sequence;
  const [isTrained, teacher] = [sequence.loss_mask[at], sequence.teacher_logprobs?.[at]];
  const likelihood = (logprob) =>
    `logprob ${number(logprob)}, probability ${number(Math.exp(logprob))}`;
  const holds = ({ start, end }) => start <= at && at < end;
  const span = policy_versions.find(holds);
  return [
    `id ${token_ids[at]}, at position ${at}`,
    isTrained ? likelihood(logprobs[at]) : "masked",
    isTrained && teacher != null && `the teacher's ${likelihood(teacher)}`,
    span && `version ${span.version}`,
    constrained?.some(holds) && "sampled under a grammar",
    advantages && `advantage ${number(advantages[at])}`,
    weights && `weight ${number(weights[at])}`,
  ]
    .filter(Boolean)
    .join("\n");
}
