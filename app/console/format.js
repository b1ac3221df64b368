// Figures and times as people read them. Times are in the browser's zone.

const NONE = "–";
const known = (format) => (value) => (Number.isFinite(value) ? format(value) : NONE);
const digits = (most) => (value) => value.toLocaleString("en", { maximumSignificantDigits: most });
const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

export const count = known((value) => value.toLocaleString("en"));
export const rounded = known(digits(3));
export const fixed = known((value) => (value && Math.abs(value) < 0.01 ? value.toPrecision(2) : value.toFixed(3)));
export const percent = known((value) => `${digits(3)(100 * value)}%`);
export const latency = known((seconds) =>
  seconds < 1 ? `${digits(3)(1000 * seconds)} ms` : `${digits(3)(seconds)} s`,
);

/** In its two largest units, or with `parts` of Infinity, exactly. */
export function duration(seconds, parts = 2) {
  if (!Number.isFinite(seconds)) return NONE;
  if (seconds < 60) return `${digits(parts === 2 ? 2 : 6)(seconds)} s`;
  let left = Math.round(seconds);
  const counts = UNITS.map(([unit, size]) => {
    const whole = Math.floor(left / size);
    left -= whole * size;
    return [whole, unit];
  });
  const shown = counts.slice(counts.findIndex(([whole]) => whole)).slice(0, parts);
  return shown
    .filter(([whole]) => whole)
    .flat()
    .join(" ");
}

export function moment(iso) {
  const options = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit" };
  return iso ? new Date(iso).toLocaleString("en", { ...options, hourCycle: "h23", timeZoneName: "short" }) : NONE;
}

export const raw = (value) => (Array.isArray(value) ? value.join(", ") : String(value));
