// The gates of a generation or a rebuild.

import { badge, h } from "./dom.js";

const opened = new Set(); // so that a list stays open when its table is drawn again

export function gateList(gates) {
  const mark = (gate) => badge(gate.passed ? "passed" : "failed", gate.passed ? "good" : "bad");
  return h(
    "ul.gates",
    gates.map((gate) => h("li", mark(gate), " ", h("b", gate.gate), " ", gate.detail)),
  );
}

/** A mark for each gate, which opens to their figures. */
export function gateSummary(id, gates) {
  if (!gates.length) return h("span.hint", "none applied");
  const marks = gates.map(({ gate, passed }) => badge(`${passed ? "✓" : "✗"} ${gate}`, passed ? "good" : "bad"));
  const ontoggle = (event) => (event.target.open ? opened.add(id) : opened.delete(id));
  return h("details", { open: opened.has(id), ontoggle }, h("summary", marks), gateList(gates));
}
