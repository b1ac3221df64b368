// The generations, and the controls that decide which of them serve.

import { call } from "./api.js";
import { checkbox, confirmChange, field } from "./dialog.js";
import { badge, byId, fill, h, table, whenChanged } from "./dom.js";
import { count, latency, moment, percent, rounded } from "./format.js";
import { gateList, gateSummary } from "./gates.js";
import { lastMinute } from "./traffic.js";

export const showGenerations = whenChanged((listing) => {
  const rows = listing.generations.toReversed().map((generation) => row(generation, listing));
  fill(byId("generation-list"), table(["Generation", "Built", "#Ads", "Model", "Rankers", "Gates", ""], rows));
  fill(byId("notices"), listing.pinned && pinNotice(listing), listing.canary && canaryNotice(listing));
  Object.assign(byId("rollback"), {
    disabled: !listing.previous,
    title: listing.previous ? "" : "No earlier generation has served",
    onclick: () => rollBack(listing),
  });
  showArms();
});

/** The canary beside the active generation, over the last minute. */
export function showArms() {
  const figures = (arm) => {
    const { rate, p99, ctr } = lastMinute(arm);
    return h(
      "li",
      `${arm}: `,
      h("b", rounded(rate)),
      " a second, p99 ",
      h("b", latency(p99)),
      ", CTR ",
      h("b", percent(ctr)),
    );
  };
  if (byId("arms")) fill(byId("arms"), ["active", "canary"].map(figures));
}

function row(generation, listing) {
  const { id } = generation;
  const name = h("td.name", h("code", id), roles(generation, listing));
  if (generation.error) return h("tr", name, h("td.fault", { colSpan: 6 }, generation.error));
  const button = (label, action) =>
    h("button.small", { ariaLabel: `${label} ${id}`, onclick: () => action(generation, listing) }, label);
  return h(
    "tr",
    name,
    h("td.tight", moment(generation.created_at)),
    h("td.number", count(generation.ads)),
    h("td.tight", h("code", generation.model)),
    h("td", generation.rankers.join(", ") || "–"),
    h("td", gateSummary(id, generation.gates)),
    h("td.actions", id !== listing.active && [button("Canary", tryCanary), button("Swap to", swap)]),
  );
}

function roles({ id, accepted, error }, { active, previous, pinned, canary }) {
  return [
    id === active && badge("active", "accent"),
    id === active && pinned && badge("pinned", "warn"),
    id === canary?.generation && badge(`canary ${percent(canary.share)}`, "violet"),
    id === previous && badge("previous"),
    !accepted && badge(error ? "damaged" : "rejected", "bad"),
  ];
}

function pinNotice({ active }) {
  const unpin = () =>
    confirmChange({
      title: "Lift the pin?",
      text: `${active} serves on. Scheduled runs train again and take changed vectors and matrices, but not what was rolled back.`,
      verb: "Lift the pin",
      risky: true,
      act: () => call("POST", "admin/swap", { generation: active }).then(() => "The pin is lifted."),
    });
  const text = "Pinned by a rollback: scheduled rebuilds refresh the ads, and keep these models, vectors and matrix.";
  return h("div.notice.warn", h("p", text), h("button.small", { onclick: unpin }, "Lift the pin"));
}

function canaryNotice({ active, canary }) {
  const end = () =>
    confirmChange({
      title: "End the canary?",
      text: `All requests go to ${active} again. No scheduled run releases what the canary held.`,
      verb: "End the canary",
      act: () => call("DELETE", "admin/canary").then(() => "The canary has ended."),
    });
  return h(
    "div.notice.violet",
    h("p", h("code", canary.generation), ` takes ${percent(canary.share)} of the requests.`),
    h("ul", { id: "arms" }),
    h("button.small", { onclick: end }, "End the canary"),
  );
}

/** A rejected generation shows what it failed, and must be forced on purpose. */
function override({ accepted, gates }) {
  const failed = gates.filter((gate) => !gate.passed);
  return accepted ? [] : [gateList(failed), checkbox("Override the failed gates", "force", { required: true })];
}

function swap(generation, { active, pinned }) {
  confirmChange({
    title: `Swap to ${generation.id}?`,
    text: `It is loaded, checked and warmed while ${active} serves, and then takes its place.${pinned ? " This lifts the pin." : ""} No scheduled run undoes a swap.`,
    controls: override(generation),
    verb: "Swap",
    risky: !generation.accepted,
    async act({ force }) {
      const answer = await call("POST", "admin/swap", { generation: generation.id, force: Boolean(force?.checked) });
      return `${answer.active} is serving.`;
    },
  });
}

function tryCanary(generation, { canary }) {
  const replaced = canary && canary.generation !== generation.id ? ` It replaces the canary ${canary.generation}.` : "";
  const value = Number((100 * (canary?.share ?? 0.05)).toPrecision(10));
  confirmChange({
    title: `Send a share to ${generation.id}?`,
    text: `Each user stays with one generation, and a larger share only adds users.${replaced}`,
    controls: [
      field("Share of the requests, in percent", "share", {
        type: "number",
        min: 0,
        max: 100,
        step: "any",
        value,
        required: true,
      }),
      override(generation),
    ],
    verb: "Set the canary",
    risky: !generation.accepted,
    async act({ share, force }) {
      const body = { generation: generation.id, share: share.valueAsNumber / 100, force: Boolean(force?.checked) };
      const answer = await call("PUT", "admin/canary", body);
      return `${answer.generation} takes ${percent(answer.share)} of the requests.`;
    },
  });
}

function rollBack({ active, previous, canary }) {
  confirmChange({
    title: `Roll back to ${previous}?`,
    text:
      `It takes the place of ${active}, and its models, vectors and matrix are pinned. ` +
      `Pauses, deletes and edits made since still apply.${canary ? " The canary ends." : ""}`,
    verb: "Roll back",
    risky: true,
    act: () =>
      call("POST", "admin/rollback", { generation: previous }).then(
        (answer) => `${answer.active} is serving, and is pinned.`,
      ),
  });
}
