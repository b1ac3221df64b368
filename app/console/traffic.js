// The tiles and the plots, from the scrapes made since the page opened.

import { bars, byId, empty, fill, h } from "./dom.js";
import { count, duration, latency, percent, rounded } from "./format.js";
import { between, parseMetrics, restarted, total } from "./metrics.js";
import { LONGEST_SPAN, linePlot } from "./plot.js";

const POINT_SECONDS = 5; // each point covers this long, which steadies a p99 under light traffic
const SUMMARY_SECONDS = 60;
const STAGES = ["queue", "users", "encode", "search", "rank", "respond"];

let scrapes = [];
let points = [];

const drawRates = linePlot(
  byId("rate-plot"),
  byId("rate-legend"),
  [
    { key: "answered", label: "2xx", tone: "accent" },
    { key: "refused", label: "4xx", tone: "warn" },
    { key: "failed", label: "5xx", tone: "bad" },
  ],
  rounded,
  1,
);

const drawLatencies = linePlot(
  byId("latency-plot"),
  byId("latency-legend"),
  [
    { key: "p50", label: "p50", tone: "accent" },
    { key: "p95", label: "p95", tone: "teal" },
    { key: "p99", label: "p99", tone: "violet" },
  ],
  latency,
  0.001,
);

/** The last minute's figures, for one arm or both. */
export function lastMinute(arm) {
  return scrapes.length > 1 ? between(scrapes[0], scrapes.at(-1), arm) : { stages: [] };
}

export function showTraffic(text, ready) {
  const scrape = { time: Date.now() / 1000, samples: parseMetrics(text) };
  if (scrapes.length && restarted(scrapes.at(-1).samples, scrape.samples)) scrapes = [];
  scrapes = scrapes.filter(({ time }) => scrape.time - time <= SUMMARY_SECONDS && time < scrape.time);
  const earlier = scrapes.findLast(({ time }) => scrape.time - time >= POINT_SECONDS) ?? scrapes[0];
  scrapes.push(scrape);
  points = points.filter(({ time }) => scrape.time - time <= LONGEST_SPAN);
  points.push(earlier ? between(earlier, scrape) : { time: scrape.time });
  drawRates(points);
  drawLatencies(points);

  const recent = lastMinute();
  const stages = recent.stages.toSorted(([a], [b]) => STAGES.indexOf(a) - STAGES.indexOf(b));
  fill(byId("stages"), stages.length ? bars(stages, latency) : empty("No requests in the last minute."));
  showTiles(scrape.samples, recent, ready);
}

function showTiles(samples, recent, ready) {
  const gauge = (name) => total(samples, name, (labels) => labels.arm === "active");
  const waiting = gauge("overlay_waiting_ads");
  const changes = waiting
    ? `${count(waiting)} wait for a rebuild`
    : `${count(gauge("overlay_ads"))} new or edited since`;
  const tiles = [
    ["Serving", ready?.generation ?? "–", `built ${duration(Math.round(gauge("generation_age_seconds")))} ago`],
    ["Ads in the build", count(gauge("generation_ads")), changes],
    ["Requests a second", rounded(recent.rate), "over the last minute"],
    ["Latency, p99", latency(recent.p99), `p50 ${latency(recent.p50)}`],
    [
      "Failed requests",
      percent(recent.failed / recent.rate),
      `${percent(recent.refused / recent.rate)} refused as invalid`,
    ],
    ["Mean predicted CTR", percent(recent.ctr), "of the recommended ads"],
  ];
  fill(
    byId("tiles"),
    tiles.map(([name, value, note]) => h("div.card", h("dt", name), h("dd", value), h("dd.hint", note))),
  );
}
