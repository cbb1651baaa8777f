// Updates what a polling view shows in place, so that focus, a selection and a click survive.

import { h } from "./dom.js";

/** Name what a node stands for. A button's handler cannot be patched, so its label is its name. */
function identity(node) {
  if (node.nodeName === "BUTTON") return node.textContent;
  if (node.nodeName === "A") return node.getAttribute("href");
  if (node.nodeName === "SECTION") return node.querySelector("h2")?.firstChild.textContent;
  if (node.nodeName === "TR")
    return node.querySelector("a")?.getAttribute("href") ?? node.firstChild?.textContent;
  return node.querySelector?.(":scope > dt")?.textContent ?? node.classList?.[0];
}

/** Map an element's children by keys that stay the same from one poll to the next. */
function keyed(element) {
  const [seen, nodes] = [new Map(), new Map()];
  for (const node of element.childNodes) {
    const name = `${node.nodeName} ${identity(node)}`;
    seen.set(name, (seen.get(name) ?? 0) + 1);
    nodes.set(`${seen.get(name)} ${name}`, node);
  }
  return nodes;
}

function patchChildren(element, model) {
  const [shown, wanted] = [keyed(element), keyed(model)];
  for (const [key, node] of shown) if (!wanted.has(key)) node.remove();
  let next = element.firstChild;
  for (const [key, node] of wanted) {
    const kept = shown.get(key);
    if (kept === next) next = next.nextSibling;
    else element.insertBefore(kept ?? node, next);
    if (kept && !kept.isEqualNode(node)) patchNode(kept, node);
  }
}

function patchNode(node, model) {
  if (node.nodeType === Node.TEXT_NODE) return void (node.data = model.data);
  for (const name of node.getAttributeNames())
    if (name !== "open" && !model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    // The page's security policy forbids setting the style attribute itself.
    if (name === "style") node.style.cssText = model.style.cssText;
    else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, model);
}

/** Do what `fill` does, but keep each node that is still wanted, with its event handlers. */
export const patch = (element, ...children) => patchChildren(element, h("div", {}, children));
