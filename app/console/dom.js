// Building the page. Data becomes text nodes and is never parsed as HTML; the page's policy forbids that too.

export const byId = (id) => document.getElementById(id);

/** `h("td.number", {title}, "12")`. The properties may be left out. Null and false children are skipped. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, ...children);
}

/** Calls `render` only when its arguments change, so that a poll leaves the focus and the selection alone. */
export function whenChanged(render) {
  let shown;
  return (...data) => {
    const key = JSON.stringify(data);
    if (key !== shown) render(...data);
    shown = key;
  };
}

/** Shows a message in an element, or hides the element if there is none. */
export function say(element, message) {
  element.textContent = message ?? "";
  element.hidden = !message;
}

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);
export const empty = (text) => h("p.empty", text);
export const failure = (error) => h("p.error", { role: "alert" }, error.message);

/** A heading that starts with `#` stands over numbers. */
export function table(headings, rows) {
  const cells = headings.map((text) => (text.startsWith("#") ? h("th.number", text.slice(1)) : h("th", text)));
  return h("table", h("thead", h("tr", cells)), h("tbody", rows));
}

/** Names beside values. A pair with no value is left out. */
export function facts(pairs) {
  return h(
    "dl.facts",
    pairs.filter(([, value]) => value != null).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

/** One bar for each `[name, value]`, on the scale of the longest among `peers`. */
export function bars(pairs, format, peers = pairs) {
  const longest = Math.max(...peers.map(([, value]) => Math.abs(value))) || 1;
  const rows = pairs.map(([name, value]) => {
    const bar = h(value < 0 ? "i.negative" : "i");
    bar.style.width = `${(100 * Math.abs(value)) / longest}%`;
    return [h("dt", { title: name }, name), h("dd.track", bar), h("dd.number", format(value))];
  });
  return h("dl.bars", rows);
}
