// Formats numbers and times for reading. An unknown value is shown as a dash, never as a zero.

const NONE = "–";
const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const precise = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });

/** Name a row's environment, and its split if it has one. */
export const source = ({ env, split }) => (split ? `${env} · ${split}` : env);

export const count = (value) => (value == null ? NONE : whole.format(value));

export const number = (value) =>
  value == null ? NONE : (Math.abs(value) >= 100 ? whole : precise).format(value || 0);

/**
 * Round to six digits, unless that gives a whole number: a reward of 0.9999999 must not look like
 * 1.
 */
export function exact(value) {
  if (value == null) return NONE;
  const short = Number(value.toPrecision(6));
  return String(Number.isInteger(short) ? value : short);
}

export function duration(seconds) {
  if (seconds == null) return NONE;
  const units = [
    [86400 * 2, 86400, "d"],
    [7200, 3600, "h"],
    [120, 60, "min"],
    [1, 1, "s"],
  ];
  const [, size, name] = units.find(([from]) => seconds >= from) ?? [0, 0.001, "ms"];
  return `${number(seconds / size)} ${name}`;
}

export const date = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
