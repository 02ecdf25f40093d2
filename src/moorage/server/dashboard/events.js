// The change records that the server keeps, the newest first.

import { control, here, hereWith, link, nodeLink, teamLink } from "./address.js";
import { ask } from "./api.js";
import { card, h, table, text } from "./dom.js";
import { live, pageOf } from "./polling.js";
import { date, fullName } from "./words.js";

const KINDS = [["", "any"], ["workload"], ["node"], ["gang"], ["deployment"], ["tenant"], ["gateway"], ["rollout"]];

export function eventsPage() {
  const list = live(() => {
    const { q, kind, before } = here().values;
    return ask("dashboard/events", { q, kind, before });
  }, ({ items, more }) => [
    eventTable(items),
    h("p", { className: "row" },
      here().values.before && h("a", { href: hereWith({ before: "" }) }, "Newest"),
      more && h("a", { href: hereWith({ before: items.at(-1).number }) }, "Older")),
  ]);
  const controls = h("div", { className: "row" }, control("Has", "q", list.update, { type: "search" }), control("Kind", "kind", list.update, { choices: KINDS }));
  return pageOf([card("Events", controls, list.element)], list);
}

function subject(kind, value) {
  const { name, tenant = value.gang?.members?.[0].tenant } = value[kind]?.name ? value[kind] : value;
  if (kind === "node") return nodeLink(value.name);
  if (kind === "tenant") return teamLink(name);
  if (kind === "workload" || kind === "gang" || kind === "deployment") return link(kind, value.workload ?? name, tenant);
  if (kind === "promise") return `of room on ${value.nodes.join(", ") || "no node"}, to a preemptor`;
  return fullName(tenant, name ?? value.owner ?? "");
}

function why(kind, value) {
  if (kind !== "node") return [value.fault ?? value.reason ?? value.cause, value.preempted_by && ` (preempted by ${value.preempted_by})`];
  return [...value.holds, ...(value.gpu_holds ?? [])].map(({ owner, reason }) => h("div", null, `held by ${owner}${reason && ": "}${reason}`));
}

export function eventTable(events) {
  const rows = events.map(({ at, kind, cause, value }) => [
    text("dim", date(at)),
    [text("dim", `${kind.replace("_", " ")} `), subject(kind, value)],
    cause.replaceAll("_", " "),
    kind === "workload" && nodeLink(value.node),
    why(kind, value),
  ]);
  return table(["time", "what", "change", "node", "why"], rows, "There are none.");
}
