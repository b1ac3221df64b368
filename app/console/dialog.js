// Asking before a change, and saying how it went.

import { byId, h, say } from "./dom.js";

const TOAST_SECONDS = 6;

/**
 * Opens a dialog. On confirmation `act` gets the form's controls, and returns a message to show.
 * If it throws, the dialog stays open with the cause. Afterwards the document gets a `changed` event.
 */
export function confirmChange({ title, text, controls = [], verb, risky = false, act }) {
  const error = h("p.error", { role: "alert", hidden: true });
  const cancel = h("button", { type: "button", autofocus: true, onclick: () => dialog.close() }, "Cancel");
  const buttons = h("fieldset.buttons", cancel, h(risky ? "button.danger" : "button.primary", verb));
  const form = h("form", h("h2", title), text && h("p", text), controls, error, buttons);
  const dialog = h("dialog", { ariaLabel: title, onclose: () => dialog.remove() }, form);
  dialog.addEventListener("cancel", (event) => buttons.disabled && event.preventDefault());
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (buttons.disabled) return;
    buttons.disabled = true;
    say(error, null);
    try {
      toast(await act(form.elements));
      dialog.close();
    } catch (problem) {
      say(error, problem.status === 0 ? `${problem.message} The change may still have been made.` : problem.message);
      if (!dialog.open) toast(error.textContent);
    }
    buttons.disabled = false;
    document.dispatchEvent(new Event("changed"));
  };
  document.body.append(dialog);
  dialog.showModal();
}

export function field(label, name, properties = {}) {
  return h("label", label, h("input", { name, autocomplete: "off", ...properties }));
}

export function checkbox(label, name, properties = {}) {
  return h("label.check", h("input", { type: "checkbox", name, ...properties }), label);
}

function toast(message) {
  const note = h("p", message);
  byId("toasts").append(note);
  setTimeout(() => note.remove(), 1000 * TOAST_SECONDS);
}
