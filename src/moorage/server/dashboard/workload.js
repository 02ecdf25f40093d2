// One workload or gang: what it asked for, where it is or why it waits, its history and its log.

import { here, link, nodeLink, teamLink } from "./address.js";
import { ask, unlessMissing } from "./api.js";
import { card, facts, h, table, text } from "./dom.js";
import { eventTable } from "./events.js";
import { live, pageOf } from "./polling.js";
import { waitFacts } from "./queue.js";
import { date, fullName, moment, request } from "./words.js";
import { stateOf, workloadTable } from "./workloads.js";

const MOST_STEPS = 100;
const MOST_MEMBERS = 200;

function withPlaceInLine(path, name, tenant) {
  return async () => {
    const found = await unlessMissing(ask(`${path}/${encodeURIComponent(name)}`, { tenant }));
    const line = found?.state === "queued" ? await ask("v1/waiting", { name: found.gang ?? name, tenant }) : { items: [] };
    return [found, line.items[0]];
  };
}

function historyOf({ isKubernetes }, name, tenant) {
  if (isKubernetes) return live(() => ask("dashboard/events", { q: JSON.stringify(name), tenant }), ({ items }) => eventTable(items), 5000);
  return live(() => ask("v1/history", { name, tenant, limit: MOST_STEPS }), ({ items, next }) => {
    const own = items.filter((step) => tenant || !step.tenant); // with no tenant given, the server has everyone's
    const rows = own.map((step) => [date(step.at), step.workload, step.event.replaceAll("_", " "), nodeLink(step.node), step.fault ?? step.cause, step.by]);
    return [
      table(["time", "workload", "event", "node", "cause", "asked by"], rows, "It has none."),
      next && h("p", { className: "dim" }, `These are the last ${MOST_STEPS}. moorage history has them all.`),
    ];
  }, 5000);
}

const GONE = "There is none of that name now.";

export function workloadPage(fleet, name) {
  const tenant = here().values.tenant ?? fleet.caller.tenant;
  const placement = withPlaceInLine("v1/workloads", name, tenant);

  // A pod that is kept out of the line has no placement, or only its last one.
  async function asked() {
    const [found, waiting] = await placement();
    const mayBeBlocked = fleet.isKubernetes && (!found || found.state === "ended");
    const { items } = mayBeBlocked ? await ask("dashboard/blocked", { q: fullName(tenant, name) }) : { items: [] };
    return [found, waiting, items.find(([owner, pod]) => owner === tenant && pod === name)?.[2]];
  }

  const now = live(asked, ([found, waiting, blockedBy]) => {
    if (blockedBy) return facts({ state: "pending", team: teamLink(tenant), "why it waits": blockedBy });
    if (!found) return h("p", { className: "dim" }, GONE);
    const { name: _, tenant: __, ...whole } = found.request;
    return [
      facts({
        state: stateOf(found),
        since: moment(found.since ?? found.booked_at),
        team: teamLink(found.tenant),
        request: request(found.request),
        node: nodeLink(found.node),
        gpus: found.gpus.join(", "),
        address: found.port && `${found.address ?? found.node}:${found.port}`,
        gang: link("gang", found.gang, found.tenant),
        deployment: link("deployment", found.request.labels?.["moorage/deployment"], found.tenant),
        "time limit ends": moment(found.deadline),
        "lease ends": moment(found.expires_at),
        "must stop": moment(found.stop_by),
        "a drain stops it": moment(found.drain_at),
        "preempted by": found.preempted_by,
        replaces: link("workload", found.replaces, found.tenant),
        "replaced by": link("workload", found.replaced_by, found.tenant),
        exit: found.exit && `status ${found.exit.status ?? "unknown"}`,
        ...waitFacts(waiting),
      }),
      h("details", null, h("summary", null, "The whole request"), h("pre", null, JSON.stringify(whole, null, 2))),
    ];
  }, 1000);
  const history = historyOf(fleet, name, tenant);
  const content = [h("h1", null, fullName(tenant, name)), card("Now", now.element), card("History", history.element)];
  if (fleet.caller.role === "read-only") return pageOf(content, now, history);
  const log = live(() => ask(`v1/workloads/${encodeURIComponent(name)}/logs`, { tenant }), (found) =>
    found.text ? h("pre", { tabIndex: 0 }, found.text) : text("dim", "It has written nothing."), 3000);
  log.element.classList.add("quiet");
  return pageOf([...content, card("Log", log.element)], now, history, log);
}

export function gangPage(fleet, name) {
  const tenant = here().values.tenant ?? fleet.caller.tenant;
  const now = live(withPlaceInLine("v1/gangs", name, tenant), ([gang, waiting]) => !gang ? h("p", { className: "dim" }, GONE) : [
    facts({ state: stateOf(gang), team: teamLink(gang.tenant), members: `${gang.placements.length}`, within: gang.within, near: gang.near.join(", "), ...waitFacts(waiting) }),
    workloadTable(gang.placements.slice(0, MOST_MEMBERS)),
    gang.placements.length > MOST_MEMBERS && h("p", { className: "dim" }, `These are the first ${MOST_MEMBERS}.`),
  ]);
  const history = historyOf(fleet, name, tenant);
  return pageOf([h("h1", null, fullName(tenant, name)), card("Now", now.element), card("History", history.element)], now, history);
}
