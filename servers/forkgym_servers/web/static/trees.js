// Lists a run's search trees, and shows one tree with the path to the selected node.

import { get } from "./api.js";
import { childrenOf, diagram, pathTo } from "./diagram.js";
import { centre, fill, h, whenShown } from "./dom.js";
import { count, exact, number } from "./format.js";
import { about } from "./group.js";
import { outcome } from "./outcome.js";
import { envColumn, fetchList, filters, lastColumns, pager } from "./listing.js";
import { message, text, transcript } from "./transcript.js";
import { card, empty, facts, heading, link, remember, table } from "./widgets.js";

const FILTERS = ["env", "split", "task_id", "task", "start"];
const NONE = "There are no trees here. The samplers mcts, tree and threads make them.";

export async function treesView({ values, signal }) {
  const runs = await get("page/runs", {}, signal);
  if (!runs.length) return [heading("Trees"), card(null, empty(NONE))];
  values.run ||= (runs.findLast((run) => run.settings?.sampler !== "linear") ?? runs.at(-1)).run_id;
  const found = await fetchList("trees", values, signal);
  const columns = [
    ["Task", (row) => link("tree", { run: values.run, number: row.number }, row.task_id), "name"],
    envColumn(found),
    ["Group", (row) => String(row.number), "number"],
    ["Leaves", (row) => count(row.leaves), "number"],
    ["Best reward", (row) => exact(row.best), "number strong"],
    ["Mean reward", (row) => number(row.mean), "number"],
    ["Sampled tokens", (row) => count(row.tokens), "number"],
    ...lastColumns("trees", values, found),
  ];
  return [
    heading("Trees"),
    card(null, filters("trees", values, runs, found)),
    found.notices,
    card(
      null,
      found.total
        ? [table(columns, found.rows), pager("trees", values, found)]
        : empty(FILTERS.some((name) => values[name]) ? "No tree matches." : NONE),
    ),
  ];
}

export async function treeView({ values, signal }) {
  const place = { run: values.run, number: values.number };
  const group = await get("page/group", place, signal);
  const { tree, rollouts } = group;
  if (!tree?.nodes.length) throw new Error(NONE);
  const [frame, reading] = [h("div.frame"), h("div")];

  function choose(node) {
    const { rollout } = tree.nodes[node];
    remember("tree", { ...place, node });
    fill(
      reading,
      card(
        [
          `The path to node ${node}`,
          rollout !== null &&
            h(
              "span",
              {},
              link("group", { ...place, members: rollout }, "Its rollout"),
              " · ",
              link("group", { ...place, members: rollout, mode: "tokens" }, "Its tokens"),
            ),
        ],
        rollout !== null && outcome(rollouts[rollout], { prefixTurns: group.prefix_turns }),
        path(tree.nodes, node),
      ),
    );
    const drawn = diagram(tree, rollouts, node, (other) => choose(other).box.focus());
    fill(frame, drawn.element);
    return drawn;
  }

  const isNode = Boolean(tree.nodes[values.node]?.kind);
  const { box, isFolded } = choose(isNode ? Number(values.node) : bestLeaf(tree, rollouts));
  whenShown(frame, () => centre(frame, box));
  return [
    heading(
      group.task_id,
      about(group),
      h("span.grow"),
      link("group", place, "Compare its leaves"),
      link("run", { run: values.run }, "Its run"),
    ),
    Boolean(values.node) &&
      !isNode &&
      h("p.notice", {}, `This tree has no node ${values.node}, so its best leaf is shown.`),
    h(
      tree.sampler === "threads" ? "div.beside.reading" : "div.beside",
      {},
      card(
        null,
        facts([
          ["Sampler", tree.sampler],
          ["Stopped by", tree.stopped],
          ["Model calls", count(tree.calls)],
          ["Sampled tokens", count(tree.tokens)],
          ["Correct leaves", `${count(tree.correct?.length)} of ${count(rollouts.length)}`],
          ["Pairs", count(tree.pairs.length)],
        ]),
        frame,
        h(
          "p.hint",
          {},
          "Each node has its value and ×visits. Click one to read its path.",
          isFolded && " A node marked +n has n leaves below it, and a click unfolds it.",
        ),
      ),
      reading,
    ),
  ];
}

function bestLeaf({ nodes }, rollouts) {
  const worth = (node) => {
    const rollout = rollouts[nodes[node].rollout];
    return !rollout ? -Infinity : rollout.failure ? -Number.MAX_VALUE : rollout.reward;
  };
  return nodes.reduce((best, _, node) => (worth(node) > worth(best) ? node : best), 0);
}

function path(nodes, last) {
  const children = childrenOf(nodes);
  return pathTo(nodes, last)
    .filter((at) => nodes[at].kind !== "thread")
    .map((at) => {
      const node = nodes[at];
      const figures = h(
        "span.hint",
        {},
        [
          `node ${at}`,
          `value ${number(node.value)}`,
          `visits ${count(node.visits)}`,
          node.process_reward !== null && `process reward ${number(node.process_reward)}`,
          node.samples > 1 && `sampled ${node.samples} times`,
        ]
          .filter(Boolean)
          .join(" · "),
      );
      const threads = children[at].filter((child) => nodes[child].kind === "thread");
      const isPart =
        node.kind === "step" ||
        (node.kind === "turn" && nodes[node.parent].kind === "step" && "text" in node);
      if (!isPart && node.kind !== "turn") return transcript(node.messages);
      const reply = isPart ? { role: "assistant", content: node.text } : node.messages[0];
      return [
        message(reply, figures),
        threads.length > 0 &&
          h(
            "div.columns.threads",
            {},
            threads.map((thread, place) =>
              h(
                "article.message",
                { "data-role": "assistant", "aria-current": thread === last && "true" },
                h(
                  "h3",
                  {},
                  `thread ${place + 1}`,
                  h("span.hint", {}, `${count(nodes[thread].tokens)} tokens`),
                ),
                text((nodes[thread].text ?? "").trimStart()),
              ),
            ),
          ),
        transcript(node.messages.slice(1)),
      ];
    });
}
