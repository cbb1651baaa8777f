// Folds the middle of a long text. The end stays visible, since answers and exceptions are there.

import { fill } from "./dom.js";
import { count } from "./format.js";
import { button } from "./widgets.js";

const [CHARACTERS, LINES] = [2000, 30];
const [LAST_CHARACTERS, LAST_LINES] = [500, 6];

/** Fill `element` with `whole`. `render(start, end)` makes the nodes for a part of that text. */
export function folded(element, whole, render) {
  const start = whole.slice(0, CHARACTERS).split("\n", LINES).join("\n").length;
  const tail = whole.slice(-LAST_CHARACTERS).split("\n").slice(-LAST_LINES).join("\n");
  const end = whole.length - tail.length;
  const unfold = () => fill(element, render(0, whole.length));
  if (end - start < 200) return unfold();
  const more = button(`Show ${count(end - start)} more characters`, unfold, { class: "more" });
  return fill(element, render(0, start), more, render(end, whole.length));
}
