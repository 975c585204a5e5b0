// The buttons of a store-and-forward agent.

/** @import { Agent } from "./types.js" */
import { act } from "./actions.js";
import { words } from "./format.js";
import { button } from "./widgets.js";

export const FORWARDING = "AGENT_ACTIVITY_FORWARDING";

/** @param {string} activity */
export function activityName(activity) {
  return words(activity, "AGENT_ACTIVITY_");
}

/** @param {"Pause" | "Resume"} verb @param {string} name @param {string} activity */
export function activityButton(verb, name, activity) {
  const outcome = () => `${name} has ${verb.toLowerCase()}d ${activityName(activity)}.`;
  const onclick = () => act(`AgentService/${verb}Agent`, { name, activity }, outcome);
  return button(`${verb} ${activityName(activity)}`, onclick, `of ${name}`);
}

/** What gets it going again. @param {Agent} agent */
export function agentRemedies({ name, status }) {
  const retry = () => act("AgentService/RetryAgent", { name }, () => `${name} is trying again.`);
  const waits = status.next_retry_time && !status.paused.includes(FORWARDING);
  return [
    status.paused.map((activity) => activityButton("Resume", name, activity)),
    waits && button("Retry now", retry, name),
  ];
}
