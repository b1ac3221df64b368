// A request's ads, and why any ad was or was not among them.

import { call, get } from "./api.js";
import { badge, bars, byId, empty, facts, failure, fill, h, table } from "./dom.js";
import { count, fixed, moment, percent, raw } from "./format.js";
import { readRequest } from "./request.js";

const MOST_FEATURES = 5;
const PARTS = { towers: "Towers", ipnn: "IPNN", hitmatch: "HitMatch", bid: "Bid" };

let shown = null; // the request whose ads are on the page
const latest = { answer: 0, explanation: 0 }; // so that a slow answer never replaces a newer one

export function startPlayground() {
  fill(byId("answer"), empty("Describe a user and send the request. Empty fields come from the stored profile."));
  fill(byId("explanation"), empty("Pick one of the ads, or ask about any other by its id."));
  byId("request").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  byId("why").onsubmit = (event) => {
    event.preventDefault();
    const id = event.target.elements.ad.value;
    if (isShown()) explain(id);
    else send(id);
  };
}

function isShown() {
  try {
    return JSON.stringify(readRequest()) === JSON.stringify(shown);
  } catch {
    return false;
  }
}

async function send(about) {
  const turn = ++latest.answer;
  latest.explanation++;
  try {
    const request = readRequest();
    const answer = await call("POST", `v1/${request.route}`, request.body);
    if (turn !== latest.answer) return;
    shown = request;
    showAds(answer, request.route === "recommend");
    const id = about ?? answer.ads[0]?.id;
    if (id) explain(id);
    else fill(byId("explanation"), empty("Ask about an ad by its id to see what keeps it out."));
  } catch (error) {
    if (turn !== latest.answer) return;
    shown = null;
    fill(byId("answer"), failure(error));
    fill(byId("answer-facts"));
    fill(byId("explanation"));
  }
}

function showAds(answer, ranked) {
  const rows = answer.ads.map((ad, place) => {
    const fields = Object.entries(ad.fields ?? {}).filter(([, value]) => value !== null && raw(value) !== "");
    const about = fields.map(([name, value]) => `${name}: ${raw(value)}`).join("\n");
    const figures = ranked ? [fixed(ad.value), percent(ad.ctr), fixed(ad.bid), fixed(ad.score)] : [fixed(ad.score)];
    const row = h(
      "tr",
      { onclick: () => explain(ad.id) },
      h("td.number.hint", String(place + 1)),
      h("td.id", h("button.link", ad.id)),
      h("td.clipped", { title: about }, fields.map(([, value]) => raw(value)).join(" · ")),
      figures.map((figure) => h("td.number", figure)),
    );
    row.dataset.ad = ad.id;
    return row;
  });
  const headings = ["#", "Ad", "Fields", ...(ranked ? ["#Value", "#CTR", "#Bid"] : []), "#Score"];
  fill(
    byId("answer"),
    (answer.warnings ?? []).map((warning) => h("p.notice.warn", warning)),
    rows.length ? table(headings, rows) : empty("No ad is eligible for this request."),
  );
  const calibration = ranked && !answer.calibrated ? " · not calibrated" : "";
  fill(byId("answer-facts"), `${count(rows.length)} from ${answer.generation} · ${answer.plan} plan${calibration}`);
}

async function explain(id) {
  const turn = ++latest.explanation;
  for (const row of byId("answer").querySelectorAll("tbody tr")) row.classList.toggle("chosen", row.dataset.ad === id);
  const [why, ad] = await Promise.allSettled([
    call("POST", "v1/explain", { ...shown.body, route: shown.route, ad: id }),
    get(`admin/ads/${encodeURIComponent(id)}`),
  ]);
  if (turn !== latest.explanation) return;
  fill(byId("explanation"), why.reason ? failure(why.reason) : [verdict(id, why.value), ad.value && record(ad.value)]);
}

function verdict(id, why) {
  const outcome = why.returned
    ? badge(`returned at rank ${count(why.rank)}`, "good")
    : badge(why.eligible ? "eligible, not returned" : "not eligible", why.eligible ? "warn" : "bad");
  const parts = Object.keys(PARTS)
    .filter((key) => key in why.parts)
    .map((key) => [PARTS[key], why.parts[key]]);
  const features = Object.entries(why.parts.features ?? {}).filter(([, weight]) => weight !== 0);
  features.sort(([, a], [, b]) => Math.abs(b) - Math.abs(a));
  const heaviest = features.slice(0, MOST_FEATURES);
  const chart = (pairs) => bars(pairs, fixed, [...parts, ...heaviest]);
  const cut = features.length > MOST_FEATURES ? `, the ${MOST_FEATURES} heaviest of ${count(features.length)}` : "";
  return [
    h("h3", h("code", id), outcome),
    why.reasons.map(({ code, detail }) => h("p.reason", h("b", code), " ", detail)),
    why.value != null &&
      h("p", "Value ", h("b", fixed(why.value)), ` = bid ${fixed(why.bid)} × CTR ${percent(why.ctr)}`),
    why.score != null && [
      h(
        "h4",
        `Retrieval score ${fixed(why.score)}${why.retrieval_rank ? `, candidate ${count(why.retrieval_rank)}` : ""}`,
      ),
      chart(parts),
    ],
    features.length > 0 && [h("h4", `Matched features${cut}`), chart(heaviest)],
  ];
}

function record(ad) {
  const pairs = [
    ["advertiser", ad.advertiser],
    ["campaign", ad.campaign],
    ["starts", ad.starts_at && moment(ad.starts_at)],
    ["ends", ad.ends_at && moment(ad.ends_at)],
    ["targeting", ad.targeting && h("code", JSON.stringify(ad.targeting))],
    ...Object.entries(ad.fields).map(([name, value]) => [name, raw(value ?? "") || null]),
  ];
  return pairs.some(([, value]) => value != null) && [h("h4", "The ad"), facts(pairs)];
}
