// Draws line charts, and bars that show shares of a total.

import { h, svg } from "./dom.js";
import { count, number } from "./format.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [560, 200, 52, 24, 10, 26];
const COLOURS = 5;

/** Return round tick values that cover `low` to `high`. */
function ticks(low, high, whole) {
  if (low === high) high = low + 1;
  const rough = (high - low) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((each) => each * power >= rough) * power, whole ? 1 : 0);
  const first = Math.floor(low / step);
  return Array.from(
    { length: Math.ceil(high / step - 1e-9) - first + 1 },
    (_, at) => (first + at) * step,
  );
}

/**
 * Draw a line chart. Each series is {name, points}, and each point is {x, y, title, href}.
 * A point's `range`, if it has one, is drawn as an error bar.
 */
export function lineChart(series, { xLabel, whole, from = Infinity }) {
  const all = series.flatMap((each) => each.points);
  const bound = (pick, start) => all.reduce((so_far, point) => pick(so_far, point.x), start);
  const xs = ticks(bound(Math.min, from), bound(Math.max, -Infinity), whole);
  const heights = all.flatMap((point) => [point.y, ...(point.range ?? [])]);
  const ys = ticks(...[Math.min, Math.max].map((pick) => heights.reduce((a, b) => pick(a, b), 0)));
  const scale = (marks, start, end) => (value) =>
    start + ((value - marks[0]) / (marks.at(-1) - marks[0])) * (end - start);
  const [x, y] = [scale(xs, LEFT, WIDTH - RIGHT), scale(ys, HEIGHT - BOTTOM, TOP)];
  const dot = (point) =>
    svg(
      "a",
      { href: point.href },
      point.range &&
        svg("path", { class: "range", d: `M${x(point.x)},${point.range.map(y).join("V")}` }),
      svg("circle", { cx: x(point.x), cy: y(point.y), r: 3.5 }, svg("title", {}, point.title)),
    );
  const line = ({ points }, at) =>
    svg(
      "g",
      { class: `series colour${at % COLOURS}${points.length > 60 ? " dense" : ""}` },
      svg("polyline", { points: points.map((point) => `${x(point.x)},${y(point.y)}`).join(" ") }),
      points.length <= 1000 && points.map(dot),
    );
  return [
    svg(
      "svg",
      { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}` },
      ys.map((value) => [
        svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
        svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, number(value)),
      ]),
      xs.map((value) =>
        svg("text", { x: x(value), y: HEIGHT - 6, "text-anchor": "middle" }, xLabel(value)),
      ),
      series.map(line),
    ),
    series.length > 1 &&
      h(
        "p.legend",
        {},
        series.map(({ name }, at) => h(`span.colour${at % COLOURS}`, {}, `● ${name}`)),
      ),
  ];
}

/** Draw points {x, y} as a small line without axes, from their lowest to their highest value. */
export function sparkline(points) {
  if (points.length < 2) return null;
  const scale = (key, start, end) => {
    const [low, high] = [Math.min, Math.max].map((pick) =>
      points.reduce((so_far, point) => pick(so_far, point[key]), points[0][key]),
    );
    // Rounding errors in a constant's means must not be drawn as a trend.
    const isFlat = high - low <= 1e-9 * Math.abs(high);
    return (point) => start + (end - start) * (isFlat ? 0.5 : (point[key] - low) / (high - low));
  };
  const [x, y] = [scale("x", 1, 119), scale("y", 20, 2)];
  return svg(
    "svg",
    { class: "sparkline series colour0", viewBox: "0 0 120 22" },
    svg("polyline", { points: points.map((point) => `${x(point)},${y(point)}`).join(" ") }),
  );
}

/** Draw each row's share of `total` as a bar. A row is {label, value, href}. */
export function shares(rows, total, tone) {
  return h(
    "div.shares",
    {},
    rows
      .toSorted((a, b) => b.value - a.value)
      .map(({ label, value, href }) =>
        h(
          "a",
          { href },
          h("span", {}, label),
          h(
            "span.track",
            {},
            h("span", {
              "data-tone": tone ?? label,
              style: { width: `${(100 * value) / total}%` },
            }),
          ),
          h("span.number", {}, count(value)),
          h("span.number.hint", {}, `${number((100 * value) / total)}%`),
        ),
      ),
  );
}
