// The history of rebuilds, their schedule, and the controls for both.

import { call } from "./api.js";
import { checkbox, confirmChange, field } from "./dialog.js";
import { badge, byId, empty, facts, fill, h, table, whenChanged } from "./dom.js";
import { duration, moment } from "./format.js";
import { gateSummary } from "./gates.js";

const TONES = { running: "accent", succeeded: "good", rejected: "warn", failed: "bad" };

export const showRuns = whenChanged((runs) => {
  const rows = runs.map(row);
  const headings = ["Run", "Started", "#Took", "Cause", "Generation", "Outcome"];
  fill(byId("run-list"), rows.length ? table(headings, rows) : empty("The service has not run a rebuild yet."));
});

export const showSchedule = whenChanged((schedule) => {
  const { paused, cron, train_cron: training } = schedule;
  const inZone = (expression) => [h("code", expression), ` in ${schedule.timezone}`];
  const list = (times) =>
    times.length && !paused
      ? h(
          "ol",
          times.map((time) => h("li", moment(time))),
        )
      : null;
  const pairs = [
    ["State", paused ? badge("paused", "warn") : badge("running", "good")],
    ["Rebuilds", cron ? inZone(cron) : `every ${duration(schedule.every_seconds, Infinity)}`],
    ["Retrains", training ? inZone(training) : "on request only"],
    ["Next rebuilds", list(schedule.next_runs)],
    ["Next training", list(schedule.next_trainings.slice(0, 1))],
  ];
  fill(byId("schedule-facts"), facts(pairs));
  Object.assign(byId("pause-schedule"), { textContent: paused ? "Resume" : "Pause", onclick: () => pause(!paused) });
  byId("edit-schedule").onclick = () => edit(schedule);
});

export function rebuild() {
  confirmChange({
    title: "Rebuild now?",
    text:
      "It reads the sources that have changed and builds a generation, while the active one serves. " +
      "It takes the latest models and files, even ones that were dropped or rolled back.",
    controls: [
      checkbox("Train the models first", "train"),
      checkbox("Serve it if it passes its gates, and lift any pin", "activate", { checked: true }),
      checkbox("Override the gates", "force"),
    ],
    verb: "Rebuild",
    async act({ train, activate, force }) {
      const body = { train: train.checked, activate: activate.checked, force: force.checked };
      return `Rebuild ${(await call("POST", "admin/rebuilds", body)).id} is queued.`;
    },
  });
}

function row(run) {
  const cause = [
    run.trigger,
    run.train && "training",
    run.force && "forced",
    run.attempt > 1 && `attempt ${run.attempt}`,
  ];
  const outcome = [
    run.error && h("p.fault", run.error),
    run.state === "skipped" && !run.warnings.length && h("p.hint", "Nothing had changed."),
    run.gates.length > 0 && gateSummary(run.id, run.gates),
    run.warnings.map((warning) => h("p.hint", warning)),
  ];
  return h(
    "tr",
    h("td.name", h("code", run.id), badge(run.state, TONES[run.state])),
    h("td.tight", run.started_at ? moment(run.started_at) : `due ${moment(run.due_at)}`),
    h("td.number", duration((Date.parse(run.finished_at) - Date.parse(run.started_at)) / 1000)),
    h("td", cause.filter(Boolean).join(", ")),
    h("td", h("code", run.generation ?? "–")),
    h("td", outcome),
  );
}

function pause(paused) {
  const verb = paused ? "Pause" : "Resume";
  confirmChange({
    title: `${verb} the schedule?`,
    text: paused ? "Scheduled rebuilds and training stop. Changes to ads through the API still apply at once." : null,
    verb,
    act: () =>
      call("PUT", "admin/schedule", { paused }).then(() => `The schedule is ${paused ? "paused" : "running"}.`),
  });
}

function edit(schedule) {
  confirmChange({
    title: "Edit the schedule",
    controls: [
      field("Rebuild: an interval in seconds, or cron", "when", {
        value: schedule.cron ?? schedule.every_seconds,
        required: true,
      }),
      field("Retrain: cron, or empty for never", "training", {
        value: schedule.train_cron ?? "",
        placeholder: "0 3 * * *",
      }),
      field("Time zone of cron", "timezone", { value: schedule.timezone, required: true }),
    ],
    verb: "Save",
    async act({ when, training, timezone }) {
      const seconds = Number(when.value);
      await call("PUT", "admin/schedule", {
        ...(Number.isFinite(seconds) ? { every_seconds: seconds } : { cron: when.value.trim() }),
        train_cron: training.value.trim() || null,
        timezone: timezone.value.trim(),
      });
      return "The schedule is saved.";
    },
  });
}
