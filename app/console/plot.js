// A line plot over the last minutes, with a legend that reads the latest point or the one under the pointer.

import { fill, h, svg } from "./dom.js";

const MARGIN = { left: 58, right: 16, top: 12, bottom: 24 };
const SPANS = [60, 120, 300, 600];
export const LONGEST_SPAN = SPANS.at(-1);

/** `lines` are `{key, label, tone}`. Returns a function that draws points: objects with `time` and those keys. */
export function linePlot(frame, legend, lines, format, leastTop) {
  let points = [];
  let pointer = null;

  function draw() {
    const { clientWidth: width, clientHeight: height } = frame;
    if (!width) return;
    const now = points.at(-1)?.time ?? 0;
    const span = SPANS.find((seconds) => seconds >= now - (points[0]?.time ?? 0)) ?? LONGEST_SPAN;
    const values = points.flatMap((point) => lines.map(({ key }) => point[key])).filter(Number.isFinite);
    const top = roundUp(Math.max(leastTop, ...values));
    const x = (time) => width - MARGIN.right - ((now - time) / span) * (width - MARGIN.left - MARGIN.right);
    const y = (value) => height - MARGIN.bottom - (value / top) * (height - MARGIN.top - MARGIN.bottom);
    const distance = (point) => Math.abs(x(point.time) - pointer);
    const read = pointer === null ? points.at(-1) : points.toSorted((a, b) => distance(a) - distance(b))[0];

    const grid = [0, top / 2, top].map((value) => [
      svg("line", { x1: MARGIN.left, x2: x(now), y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ]);
    const times = [
      [span, "start"],
      [span / 2, "middle"],
      [0, "end"],
    ].map(([ago, anchor]) => {
      const label = !ago ? "now" : ago % 60 ? `${ago} s ago` : `${ago / 60} min ago`;
      return svg("text", { x: x(now - ago), y: height - 7, "text-anchor": anchor }, label);
    });
    const drawn = lines.filter(({ key }, place) => place === 0 || points.some((point) => point[key] > 0));
    const paths = drawn
      .toReversed()
      .map(({ key, tone }) => svg("path", { class: tone, d: outline(points, key, x, y) }));
    const cursor =
      pointer !== null && read && svg("line", { x1: x(read.time), x2: x(read.time), y1: y(0), y2: y(top) });
    fill(frame, svg("svg", { width, height, "aria-hidden": true }, grid, times, cursor, paths));
    fill(
      legend,
      lines.map(({ key, label, tone }) => h(`li.${tone}`, `${label} `, h("b", format(read?.[key])))),
    );
  }

  function point(position) {
    pointer = position;
    draw();
  }

  frame.onpointermove = (event) => point(event.clientX - frame.getBoundingClientRect().left);
  frame.onpointerleave = () => point(null);
  new ResizeObserver(draw).observe(frame);
  return (latest) => {
    points = latest;
    draw();
  };
}

/** The line breaks where a value is missing, and a lone value is a dot. */
function outline(points, key, x, y) {
  const steps = points.map((point, place) => {
    if (!Number.isFinite(point[key])) return "";
    const spot = `${x(point.time).toFixed(1)} ${y(point[key]).toFixed(1)}`;
    return Number.isFinite(points[place - 1]?.[key]) ? `L${spot}` : `M${spot}h0`;
  });
  return steps.join("");
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}
