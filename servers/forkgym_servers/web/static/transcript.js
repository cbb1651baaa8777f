// Shows chat messages, with their code highlighted.

import { h } from "./dom.js";
import { folded } from "./folding.js";
import { code } from "./highlight.js";
import { image } from "./images.js";
import { isTerminalOutput, terminalOutput, visible } from "./terminal.js";

const FENCE = /(```([\w+-]*)[ \t]*\r?\n)([^]*?)(```|$)/g;

export const isReply = ({ role }) => role === "assistant";

export const transcript = (messages) => messages.map((each) => message(each));

export function message({ role, content, reasoning_content, reasoning, tool_calls }, ...extras) {
  const render = (whole) =>
    role !== "assistant" && isTerminalOutput(whole) ? terminalOutput(whole) : text(whole);
  const part = (each) =>
    each.image_url?.url
      ? image(each.image_url.url)
      : render(typeof each.text === "string" ? each.text : JSON.stringify(each));
  const parts = Array.isArray(content) ? content.map(part) : content ? render(content) : null;
  const thought = reasoning_content ?? reasoning;
  return h(
    "article.message",
    { "data-role": role },
    h("h3", {}, role, extras),
    thought && h("div.thought", {}, text(String(thought))),
    parts ?? (!tool_calls?.length && h("p.hint", {}, "(empty)")),
    (tool_calls ?? []).map(toolCall),
  );
}

/** Show a call. If its one argument is a command or a program, show that without JSON's escapes. */
function toolCall({ function: { name, arguments: given } }) {
  const written = typeof given === "string" ? given : JSON.stringify(given ?? {});
  const [key, value] = onlyArgument(written) ?? [];
  const isCode = typeof value === "string" && (key === "command" || value.includes("\n"));
  const whole = visible(isCode ? value : `${name}(${written})`);
  const language = isCode ? "" : "json";
  return [
    isCode && h("p.hint.called", {}, h("span.call", {}, name), `, with the ${key}`),
    folded(h("div"), whole, (start, end) => code(whole.slice(start, end), language)),
  ];
}

function onlyArgument(written) {
  try {
    const entries = Object.entries(JSON.parse(written));
    return entries.length === 1 ? entries[0] : null;
  } catch {
    return null;
  }
}

/** Render prose and code. The end of a folded text may begin within a block, so it stays plain. */
export function text(written) {
  const whole = visible(written);
  const render = (start, end) => (start ? whole.slice(start, end) : blocks(whole.slice(0, end)));
  return folded(h("div.text"), whole, render);
}

/**
 * Split text into prose and code. Fences stay visible, since a missing one often explains a bad
 * rollout.
 */
function blocks(source) {
  const parts = [];
  let end = 0;
  for (const found of source.matchAll(FENCE)) {
    const [all, opening, language, body, closing] = found;
    const block = code(body, language);
    block.prepend(h("span.fence", {}, opening));
    block.append(h("span.fence", {}, closing));
    parts.push(source.slice(end, found.index), block);
    end = found.index + all.length;
  }
  return [parts, source.slice(end)];
}
