// A trigger's state, and the buttons that change it.

/** @import { Trigger } from "./types.js" */
import { act, ask } from "./actions.js";
import { h } from "./dom.js";
import { words } from "./format.js";
import { badge, button } from "./widgets.js";

/** An enabled trigger that has a cause is `waiting`. @param {Trigger} trigger */
export function stateOf({ status }) {
  const state = words(status.state, "TRIGGER_STATE_");
  return state === "enabled" && status.cause ? "waiting" : state;
}

/** @param {Trigger} trigger */
export function triggerBadge(trigger) {
  const state = stateOf(trigger);
  return badge(state, state === "enabled" ? "good" : state === "disabled" ? "off" : "warn");
}

/** @param {Trigger} trigger */
export function joinOf({ join }) {
  return ["AND", "XOR"].find((type) => join?.type === `JOIN_TYPE_${type}`);
}

/** @param {"Suspend" | "Resume" | "Enable" | "Disable"} verb @param {string} name */
function set(verb, name) {
  const outcome = (/** @type {Trigger} */ { status }) =>
    `${name} is ${words(status.state, "TRIGGER_STATE_")}.`;
  return act(`TriggerService/${verb}Trigger`, { name }, outcome);
}

/** Suspend, or what ends the present stop. @param {Trigger} trigger */
export function switchButton(trigger) {
  const state = stateOf(trigger);
  const verb = state === "disabled" ? "Enable" : state === "suspended" ? "Resume" : "Suspend";
  return button(verb, () => set(verb, trigger.name), trigger.name);
}

/** @param {Trigger} trigger */
export function triggerButtons(trigger) {
  const { name } = trigger;
  const effect =
    "It disconnects. What is running finishes, and the rest goes back to the broker. " +
    "A topic source that is not durable misses what is sent meanwhile.";
  const disable = async () =>
    (await ask(`Disable ${name}?`, "Disable", h("p", {}, effect))) && set("Disable", name);
  return [
    switchButton(trigger),
    stateOf(trigger) !== "disabled" && button("Disable", disable, name),
  ];
}
