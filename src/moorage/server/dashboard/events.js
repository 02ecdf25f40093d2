// The newest change records.

import { card, h, nodeLink, show, table, text } from "./dom.js";
import { fullName } from "./words.js";

export function eventsPage(fleet) {
  const list = h("div");
  return { content: [card("Recent events", list)], update: () => show(list, eventTable(fleet.events)) };
}

export function eventTable(events) {
  const rows = events.map(({ at, kind, cause, value }) => [
    text("dim", new Date(at * 1000).toLocaleTimeString("en-GB")),
    kind === "node" ? "node" : [text("dim", `${kind} `), fullName(value.tenant, value.workload ?? value.name ?? value.owner)],
    cause.replaceAll("_", " "),
    nodeLink(kind === "node" ? value.name : value.node),
  ]);
  return table(["time", "what", "change", "node"], rows, "Nothing has happened yet.");
}
