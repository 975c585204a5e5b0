// The server's findings, each with what can be done about it.

/** @import { Agent, Child, Finding, Trigger } from "./types.js" */
import { agentRemedies } from "./agents.js";
import { h } from "./dom.js";
import { counted, words } from "./format.js";
import { address } from "./route.js";
import { stateOf, switchButton } from "./triggers.js";
import { badge, buttonLink } from "./widgets.js";

/** @param {Finding} finding */
export function kindOf({ kind }) {
  return words(kind, "FINDING_KIND_");
}

/** @param {Finding} finding */
export function isProblem({ severity }) {
  return severity === "SEVERITY_PROBLEM";
}

/** `triggers/bill` as a noun, a name and the view that shows it. @param {string} subject */
export function placeOf(subject, connection = "") {
  const [plural = "", ...rest] = subject.split("/");
  const name = rest.join("/");
  /** @type {Record<string, string>} */
  const views = {
    triggers: address("trigger", { name }),
    destinations: address("queues", { connection, filter: name }),
    agents: address("forwarding", { filter: name }),
  };
  const href = name && (views[plural] ?? address(plural, { filter: name }));
  return { noun: plural.replace(/s$/, ""), name, href };
}

/** The address of the dead letters that a finding counts. @param {Finding} finding */
export function lettersOf({ subject, connection }) {
  const { noun, name } = placeOf(subject);
  if (noun === "trigger") return address("letters", { trigger: name });
  const queue = noun === "consumer" ? `dead.consumer.${name}` : name;
  return address("letters", { connection, queue });
}

/** @param {Finding} finding @param {Trigger[]} triggers @param {Agent[]} agents @returns {Child} */
function remedy(finding, triggers, agents) {
  const { subject, connection } = finding;
  const { name, href } = placeOf(subject, connection);
  switch (kindOf(finding)) {
    case "trigger stopped": {
      // It may have started since the finding, and must then not be offered for suspension.
      const stopped = triggers.filter((trigger) => trigger.name === name);
      return stopped
        .filter((t) => ["suspended", "disabled"].includes(stateOf(t)))
        .map(switchButton);
    }
    case "receiver not running":
      return buttonLink("Receivers", address("receivers", { link: subject }));
    case "dead letters":
      return buttonLink("Read and replay", lettersOf(finding));
    case "open joins":
      return buttonLink("Open joins", address("joins", { trigger: name }));
    case "forwarding":
      return agents.filter((agent) => agent.name === name).map(agentRemedies);
    case "no receiver": {
      const browse = address("browse", { connection, destination: name });
      return buttonLink("Browse", name.startsWith("topic://") ? href : browse);
    }
  }
}

/** Advice is words, a command, or words and then a command. @param {string} advice */
function adviceOf(advice) {
  const [, before, command, after] = /^(.*?)(?:(triggerd .*?)(, or .*)?)?$/s.exec(advice) ?? [];
  return h("p.advice", {}, before, command && h("code", {}, command), after);
}

/** @param {Finding[]} findings @param {Trigger[]} triggers @param {Agent[]} agents */
export function findingList(findings, triggers, agents) {
  const items = findings.map((finding) => {
    const { subject, connection, count, problem, advice } = finding;
    const { noun, name, href } = placeOf(subject, connection);
    const unit = kindOf(finding) === "open joins" ? "join" : "message";
    const elsewhere = !["", "default", name].includes(connection) && ` on ${connection}`;
    const title = [
      name && h("a", { href }, name),
      h("span.muted", {}, noun, elsewhere),
      Number(count) > 0 && h("span.count", {}, counted(count ?? 0, unit)),
    ];
    return h(
      "li",
      { key: [finding.kind, connection, subject].join(" ") },
      isProblem(finding) ? badge("problem", "bad") : badge("notice", "warn"),
      h("div.what", {}, h("p.title", {}, title), h("p.problem", {}, problem), adviceOf(advice)),
      h("div.actions", {}, remedy(finding, triggers, agents)),
    );
  });
  return h("ul.card.findings", {}, items);
}
