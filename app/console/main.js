// Signing in, and keeping the page current.

import { get, session } from "./api.js";
import { badge, byId, fill, h, say, whenChanged } from "./dom.js";
import { showArms, showGenerations } from "./generations.js";
import { startPlayground } from "./playground.js";
import { rebuild, showRuns, showSchedule } from "./rebuilds.js";
import { offerCanary, useSchema } from "./request.js";
import { showTraffic } from "./traffic.js";

const POLL_SECONDS = 2;
const POLLED = ["readyz", "metrics", "admin/generations", "admin/schedule", "admin/rebuilds?limit=50"];
let timer;
let polls = 0;
let described = null; // the generation whose schema the playground has

const showHealth = whenChanged((text, tone, device, backends = {}) => {
  const title = Object.entries(backends)
    .map(([part, backend]) => `${part}: ${backend}`)
    .join("\n");
  fill(byId("health"), device && h("span.hint", { title }, device), badge(text, tone));
});

/** Each part is shown if its call succeeds, so that a service that is not ready can still be rolled back. */
async function refresh() {
  clearTimeout(timer);
  if (document.hidden || !session.token()) return;
  const turn = ++polls;
  const results = await Promise.allSettled(POLLED.map(get));
  const [ready, metrics, listing, schedule, runs] = results.map((result) => result.value);
  const stale = listing && listing.active !== described;
  const schema = stale ? await get("v1/schema").catch(() => null) : null;
  if (turn !== polls) return;
  const problem = results.find((result) => result.reason)?.reason;
  if (problem?.status === 401) return askForToken("That is not this service's admin token.");
  timer = setTimeout(refresh, 1000 * POLL_SECONDS);

  byId("sign-in").hidden = true;
  byId("console").hidden = false;
  say(byId("outage"), problem && `${problem.message} What is shown may be out of date; the console keeps trying.`);
  if (ready) showHealth("ready", "good", ready.device, ready.backends);
  else showHealth(results[0].reason.status ? "not ready" : "unreachable", "bad");
  if (metrics) showTraffic(metrics, ready);
  if (listing) {
    showGenerations(listing);
    offerCanary(Boolean(listing.canary));
  }
  if (runs) showRuns(runs.rebuilds);
  if (schedule) showSchedule(schedule);
  if (schema) {
    useSchema(schema);
    described = schema.generation;
  }
  showArms();
}

function askForToken(message) {
  session.end();
  document.querySelector("dialog")?.close();
  byId("console").hidden = true;
  byId("sign-in").hidden = false;
  say(byId("sign-in").querySelector(".error"), message);
  byId("sign-in").elements.token.focus();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = event.target.elements.token.value.trim();
  event.target.reset();
  if (!/^[ -~]+$/.test(token)) return askForToken("A token has only ASCII letters, digits and signs.");
  session.start(token);
  refresh();
};
byId("sign-out").onclick = () => {
  session.end();
  location.reload();
};
byId("rebuild").onclick = rebuild;
document.addEventListener("changed", refresh);
document.addEventListener("visibilitychange", refresh);
startPlayground();
if (session.token()) refresh();
else askForToken();
