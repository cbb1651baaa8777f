// Manages live episodes that fork from each other. Each episode is forked before every step, and
// the copy is kept as a standby. Going back to that turn is then a real fork. If the copy is gone
// or could not be made, the actions are replayed.

import { get, isLost, post, postWithRetries, query } from "./api.js";

const held = new Set();

/** Free every episode that none of `branches` needs. */
export function releaseAllBut(branches) {
  const needed = new Set(branches.flatMap((branch) => branch.episodeIds));
  const episodes = [...held].filter((id) => !needed.has(id));
  for (const id of episodes) held.delete(id);
  if (episodes.length) post("page/discard", { episodes }, { keepalive: true }).catch(() => {});
}

const kept = (state) => (held.add(state.episode_id), state);
const said = (messages) => JSON.stringify(messages.map(({ role, content }) => [role, content]));

/** Fork an episode that should be at `turn`. Return null if it is not, or cannot be forked. */
async function forked(id, turn) {
  const reply = await postWithRetries(`v1/episodes/${id}/fork`, { count: 1 }).catch(() => null);
  const state = reply && kept(reply.episodes[0]);
  return state?.turn === turn ? state : null;
}

export class Branch {
  /** This is the action whose reply was lost. No other may be played until it has one. */
  unanswered = null;
  /** This is true once the branch has turns that the user would have to play again. */
  hasOwnWork = false;

  /**
   * `turns[0]` is the opening. Each turn is {action, state}. It may have the id of a `standby`, and
   * the observation that it had `before` a replay gave another. If it `isStored`, it was replayed
   * from the rollout in `source`.
   */
  constructor(task, state, turns, source = null) {
    Object.assign(this, { task, state, turns, source });
  }

  static async reset(task) {
    const { env, ...body } = task;
    const state = kept(await postWithRetries(`v1/envs/${encodeURIComponent(env)}/reset`, body));
    return new Branch(task, state, [{ state }]);
  }

  /** Have the service replay the rollout at `source.place`, or only its first `count` turns. */
  static async stored(source, count) {
    const { task, state, turns, stopped } = await postWithRetries(
      `page/replay?${query({ ...source.place, turns: count })}`,
    );
    for (const turn of turns) turn.isStored = true;
    const branch = Object.assign(new Branch(task, state, turns, source), { stopped });
    for (const id of branch.episodeIds) held.add(id);
    return branch;
  }

  get episodeIds() {
    return [this.state.episode_id, ...this.turns.map(({ standby }) => standby)].filter(Boolean);
  }

  get isOver() {
    return this.state.terminated || this.state.truncated;
  }

  get isUnplayed() {
    return this.turns.length === 1 && !this.unanswered;
  }

  /** Return the conversation of whoever acts next. A player sees only its own, as in a run. */
  get messages() {
    const isOwn = (turn) => turn?.state.player === this.state.player;
    return this.turns.flatMap((turn, at) => {
      const moved = isOwn(this.turns[at - 1]);
      const isSeen = ({ role }) => (role === "tool" && at ? moved : isOwn(turn));
      return [...(moved ? [turn.action] : []), ...turn.state.observation.filter(isSeen)];
    });
  }

  async step(action) {
    const { episode_id: id, turn } = this.state;
    const last = this.turns.at(-1);
    if (!this.unanswered) last.standby ??= (await forked(id, turn))?.episode_id;
    try {
      this.state = await postWithRetries(`v1/episodes/${id}/step`, { action, turn });
    } catch (error) {
      if (isLost(error)) [this.unanswered, this.hasOwnWork] = [action, true];
      else if ([404, 409].includes(error.status)) this.unanswered = null; // No reply will come.
      throw error;
    }
    [this.unanswered, this.hasOwnWork] = [null, true];
    this.turns = [...this.turns, { action, state: this.state }];
  }

  async score() {
    const state = await get(`v1/episodes/${this.state.episode_id}/reward`);
    if (state.turn !== this.state.turn)
      throw new Error("The episode has a turn that is not shown here. Fork the last one to go on.");
    this.state = state;
  }

  async fork(turn) {
    const turns = this.turns.slice(0, turn + 1);
    const sources = [turn === this.state.turn && this.state.episode_id, turns[turn].standby];
    let state;
    for (const id of sources.filter(Boolean)) state ??= await forked(id, turn);
    const branch = state
      ? new Branch(this.task, state, turns, this.source)
      : await this.#replayed(turns);
    branch.hasOwnWork = turns.some(({ action, isStored }) => action && !isStored);
    return Object.assign(branch, { origin: { number: this.number, turn } });
  }

  /** Play `turns` in a new episode. Only the service can replay what sub-agents did in them. */
  async #replayed(turns) {
    const stored = turns.filter(({ isStored }) => isStored).length;
    const branch = await (stored
      ? Branch.stored(this.source, stored - 1)
      : Branch.reset(this.task));
    for (const [at, { action, state }] of turns.entries()) {
      if (at < stored) continue;
      if (at && (branch.isOver || branch.turns.length < at)) break;
      if (at) await branch.step(action);
      if (said(state.observation) !== said(branch.state.observation))
        branch.turns[at].before = state.observation;
    }
    return branch;
  }
}
