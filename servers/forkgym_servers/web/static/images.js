// Shows an image that a message or a sequence holds. No address is ever loaded.

import { h } from "./dom.js";

// An SVG is left out, because it is markup.
const RASTER = /^data:image\/(png|jpe?g|webp|gif);base64,/;

const note = (text) => h("span.hint.unshown", {}, text);

/** Return the image in a data URL, or a note for any other URL. */
export function image(url) {
  const source = String(url);
  if (!RASTER.test(source)) return note(`An image that is not loaded: ${source.slice(0, 200)}`);
  const element = h("img", { src: source, alt: "An image that the model was shown" });
  element.addEventListener("error", () => element.replaceWith(note("An unreadable image.")));
  element.addEventListener("load", () => {
    element.title = `${element.naturalWidth} × ${element.naturalHeight} pixels`;
  });
  return element;
}
