// Shows a command's output as a terminal would, and on request as the model read it.

import { fill, h } from "./dom.js";
import { folded } from "./folding.js";
import { button } from "./widgets.js";

// The last two ranges reverse the direction of the text that follows them.
const CONTROLS = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)/g;
const EXIT_STATUS = /^\[Exit code (-?\d+)\.[^\n\]]*\]$/gm;
const ESCAPE =
  /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-Z\\^-~]/;
const PIECES = new RegExp(`${ESCAPE.source}|[^]`, "gu");

const NAMES = { "\0": "NUL", "\x07": "BEL", "\b": "BS", "\r": "CR", "\x1b": "ESC" };

/** Name each control character, as in ⟨ESC⟩, since a browser shows most of them as nothing. */
export const visible = (text) =>
  text.replace(CONTROLS, (character) => {
    const code = character.charCodeAt(0).toString(16).padStart(2, "0");
    return `⟨${NAMES[character] ?? `0x${code}`}⟩`;
  });

export const isTerminalOutput = (text) => text.search(EXIT_STATUS) >= 0 || text.includes("\x1b[");

export function terminalOutput(whole) {
  const screen = h("pre.text.terminal");
  const draw = (isExact) => {
    const { text, runs } = isExact ? { text: visible(whole), runs: [] } : emulated(whole);
    for (const { 0: line, 1: status, index: start } of text.matchAll(EXIT_STATUS))
      runs.push({ start, end: start + line.length, style: status === "0" ? "exit" : "exit bad" });
    runs.sort((a, b) => a.start - b.start);
    folded(screen, text, (start, end) => styled(text, runs, start, end));
    fill(toggle, isExact ? "Show it as a terminal would" : "Show it as the model read it");
    toggle.onclick = () => draw(!isExact);
  };
  const toggle = button("", () => {}, { class: "more" });
  draw(false);
  return [screen, whole.search(CONTROLS) >= 0 && toggle];
}

function styled(text, runs, at, end) {
  const nodes = [];
  for (const run of runs) {
    const [from, to] = [Math.max(run.start, at), Math.min(run.end, end)];
    if (from >= to) continue;
    nodes.push(text.slice(at, from), h("span", { class: run.style }, text.slice(from, to)));
    at = to;
  }
  return [nodes, text.slice(at, end)];
}

/**
 * Apply colours, carriage returns, backspaces and erasing within a line. Other escape sequences are
 * left out. Return the text, and the `runs` of it that have a style.
 */
function emulated(whole) {
  const runs = [];
  let [text, cells, column, pen] = ["", [], 0, {}];
  const endLine = (ending) => {
    for (const [character, style] of Array.from(cells, (cell) => cell ?? [" ", ""])) {
      const [start, last] = [text.length, runs.at(-1)];
      text += character;
      if (last?.end === start && last.style === style) last.end = text.length;
      else if (style) runs.push({ start, end: text.length, style });
    }
    [text, cells, column] = [text + ending, [], 0];
  };
  if (whole.search(CONTROLS) < 0) return { text: whole, runs };
  for (const [piece, given, command] of whole.matchAll(PIECES)) {
    if (command === "m") pen = penAfter(pen, given);
    else if (command === "K" && given === "1") cells.fill(undefined, 0, column + 1);
    else if (command === "K") cells.length = given === "2" ? 0 : Math.min(column, cells.length);
    else if (command === "G") column = Math.min(Math.max((Number(given) || 1) - 1, 0), 500);
    else if (piece === "\n") endLine("\n");
    else if (piece === "\r") column = 0;
    else if (piece === "\b") column = Math.max(column - 1, 0);
    else if (piece[0] !== "\x1b" || piece.length === 1)
      cells[column++] = [visible(piece), pen.style ?? ""];
  }
  endLine("");
  return { text, runs };
}

/** Follow the codes for bold and for the 16 basic colours of text. */
function penAfter({ colour, bold }, given) {
  const codes = given.split(";").map(Number);
  for (let at = 0; at < codes.length; at++) {
    const code = codes[at];
    if (code === 0) [colour, bold] = [null, null];
    else if (code === 1 || code === 22) bold = code === 1 && "bold";
    else if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) colour = `ansi${code % 10}`;
    else if (code === 38 || code === 39) colour = null;
    if (code === 38 || code === 48) at += codes[at + 1] === 5 ? 2 : 4; // These take arguments.
  }
  return { colour, bold, style: [colour, bold].filter(Boolean).join(" ") };
}
