// Shows a rollout's conversations: each player's, each sub-agent's within the turn that started it,
// and those that were left behind.

import { fill, h } from "./dom.js";
import { exact } from "./format.js";
import { advantageRange, rewardsOf } from "./outcome.js";
import { isGame, isOutside, kindsOfReplies, numberedTurns, rootsOf } from "./rollout_turns.js";
import { isReply, message, transcript } from "./transcript.js";
import { badge } from "./widgets.js";

const hint = (text) => h("span.hint", {}, text);
const figure = (text) => h("span.figure", {}, text);

/** Show the rollout's conversations, without its first `shared` messages. */
export function conversations(rollout, figures, shared = 0) {
  const view = new RolloutView(rollout, figures);
  return [
    isOutside(rollout) &&
      h(
        "p.hint",
        {},
        "An outside agent played this rollout. These are its calls to the model, which need not " +
          "be the episode's actions.",
      ),
    isGame(rollout)
      ? h(
          "div.columns.players",
          {},
          rootsOf(rollout).map((player) =>
            h("section.player", {}, h("h2", {}, `Player ${player.name}`), view.agent(player)),
          ),
        )
      : view.agent(view.main, shared),
  ];
}

/** Show the first `count` messages, which several rollouts share, without one rollout's figures. */
export function sharedOpening(rollout, prefixTurns, count) {
  const turns = rollout.turns?.map((turn) => ({ ...turn, reward: null }));
  const view = new RolloutView({ ...rollout, turns }, { prefixTurns });
  return view.messages(view.main).slice(0, count);
}

/** Return a function that shows the sub-agents of the main agent's turn with a given number. */
export function subagentsByTurn(rollout, prefixTurns) {
  const view = new RolloutView(rollout, { prefixTurns });
  return (number) => view.startedIn(view.turns.find((turn) => turn.number === number));
}

class RolloutView {
  constructor(rollout, figures) {
    Object.assign(this, { rollout, prefixTurns: figures.prefixTurns });
    this.turns = numberedTurns(rollout, figures);
    this.agents = rollout.agents ?? [];
    this.main = { ...this.agents[0], messages: rollout.messages };
  }

  /** Show all of one agent. Sub-agents that belong to no reply of it come last. */
  agent(agent, shared = 0) {
    const placed = new Set(this.kinds(agent).map(({ turn }) => turn?.index));
    return [
      this.earlierConversations(agent),
      this.messages(agent).slice(shared),
      this.agents
        .filter(({ parent, turn }) => parent && parent === agent.name && !placed.has(turn))
        .map((child) => this.subagent(child)),
    ];
  }

  kinds(agent) {
    return kindsOfReplies(this.rollout, agent, this.turns, this.prefixTurns);
  }

  /** Return the nodes of each message. */
  messages(agent) {
    const kinds = this.kinds(agent).values();
    return agent.messages.map((each) => {
      if (!isReply(each)) return message(each);
      const kind = kinds.next().value;
      const element = message(each, labels(kind));
      element.classList.toggle("given", Boolean(kind.given || kind.isPrompt));
      const isFirstSampled = this.prefixTurns > 0 && kind.turn?.index === 0;
      return [
        isFirstSampled && h("div.turn.sampled", {}, "Sampling starts here"),
        element,
        this.startedIn(kind.turn),
      ];
    });
  }

  startedIn(turn) {
    const started = this.agents.filter(
      (agent) => turn && agent.parent && agent.turn === turn.index,
    );
    return started.map((agent) => this.subagent(agent));
  }

  subagent(agent) {
    const { name, role, stop_reason: outcome, info } = agent;
    const fork = info?.kept ? "its fork was kept" : "its fork was thrown away";
    const title = [
      h("strong", {}, `Sub-agent ${name}`),
      role !== "subagent" && hint(role),
      outcome && badge(outcome, outcome === "finished" ? "done" : outcome),
      info?.world === "fork" && hint(fork),
      agent.reward != null && figure(`reward ${exact(rewardsOf(agent).reward)}`),
    ];
    return lazyDetails("details.aside.agent", title, () => this.agent(agent));
  }

  earlierConversations({ earlier_conversations: earlier = [] }) {
    const isCompacted = !isOutside(this.rollout);
    const title = isCompacted ? "The model's context before compaction" : "Earlier conversation";
    return [
      isCompacted &&
        earlier.length > 0 &&
        h(
          "p.hint",
          {},
          "The context was compacted, so the model never saw the whole conversation below at once.",
        ),
      earlier.map((each, at) =>
        lazyDetails("details.aside.earlier", `${title} ${at + 1} of ${earlier.length}`, () =>
          transcript(each),
        ),
      ),
    ];
  }
}

function labels({ turn, given, isPrompt, isAnswer, reply }) {
  if (given) return [hint(`turn ${given}`), badge("given, not sampled", "given")];
  if (isPrompt) return badge("part of the prompt", "given");
  if (!turn) return hint(isAnswer ? "answer" : `reply ${reply}`);
  return [
    hint(turn.step ? `step ${turn.step}` : `turn ${turn.number}`),
    turn.reward != null && figure(`reward ${exact(turn.reward)}`),
    turn.advantage && figure(`advantage ${advantageRange(turn.advantage)}`),
  ];
}

/** A conversation may be long, so it is rendered when it is opened. */
function lazyDetails(selector, title, render) {
  const body = h("div");
  const details = h(selector, {}, h("summary", {}, title), body);
  details.addEventListener("toggle", () => fill(body, render()), { once: true });
  return details;
}
