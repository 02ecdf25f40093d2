// Lists of workloads, and the search for any name.

import { control, here, href, link, listed, nodeLink, pager } from "./address.js";
import { ask } from "./api.js";
import { card, h, table, text } from "./dom.js";
import { live, pageOf } from "./polling.js";
import { moment, request } from "./words.js";

const STATES = [["", "not ended"], ["queued"], ["reserved"], ["running"], ["paused"], ["stopping"], ["lost"], ["ended"]];
const POD_STATES = [["", "not ended"], ["queued"], ["stopping"], ["ended"]];

export const workloadLink = ({ workload, tenant }) => link("workload", workload, tenant);

// Kubernetes' scheduler does not follow a pod from bound to running.
let isKubernetes = false;
export const setKubernetes = (value) => (isKubernetes = value);
export const stateName = (state) => (isKubernetes && ["reserved", "running"].includes(state) ? "placed" : state);

export function stateOf({ state, cause, fault }) {
  const asked = cause === "resuming" ? "asked to resume" : "asked to pause";
  const words = !cause ? stateName(state) : state === "paused" ? asked : `${state} (${cause})`;
  return [words, fault && h("div", { className: "bad" }, fault)];
}

// When it is asked to stop, by its time limit or a drain; or once it is stopping, when it must be gone.
export const endOf = ({ stop_by, deadline, drain_at }) => stop_by ?? (deadline && drain_at ? Math.min(deadline, drain_at) : (deadline ?? drain_at));

export function workloadTable(placements, whenEmpty = "None.") {
  const rows = placements.map((each) => [workloadLink(each), stateOf(each), nodeLink(each.node), request(each.request), moment(each.since ?? each.booked_at), moment(endOf(each))]);
  return table(["workload", "state", "node", "request", "since", "ends"], rows, whenEmpty);
}

// `fixed` narrows it, as to one node or one team.
export function workloadList(fixed = {}) {
  const { q, state, page, tenant } = here().values;
  return ask("dashboard/workloads", { q, state, page, tenant, ...fixed });
}

export function workloadsPage(fleet) {
  const list = live(workloadList, (found) => [workloadTable(found.items, "No workload matches."), pager(found)]);
  const controls = h("div", { className: "row" },
    control("Name has", "q", list.update, { type: "search" }),
    control("State", "state", list.update, { choices: fleet.isKubernetes ? POD_STATES : STATES }),
    !fleet.caller.tenant && control("Team", "tenant", list.update));
  return pageOf([card("Workloads", controls, list.element)], list);
}

export function searchPage(fleet) {
  const { q = "" } = here().values;
  const results = live(() => ask("dashboard/search", { q }), ({ found, most }) => {
    const rows = Object.entries(found).filter(([, keys]) => keys.length).map(([kind, keys]) => [kind, [
      listed(keys.slice(0, most).map(([tenant, name]) => link(kind, name, tenant))),
      keys.length > most && [", ", kind === "workload" ? h("a", { href: href("workloads", "", { q }) }, "and more") : text("dim", "and more")],
    ]]);
    const past = !q.includes("/") ? link("workload", q) : link("workload", q.split("/")[1], q.split("/")[0]);
    return table(["kind", "names"], rows, ["Nothing has that name now. A workload that ended long ago may have a history: ", past]);
  }, Infinity);
  if (!fleet.isKubernetes) return pageOf([card(`Names with “${q}”`, results.element)], results);
  const blocked = blockedPods(q);
  return pageOf([card(`Names with “${q}”`, results.element), blocked.card], results, blocked);
}

export function blockedPods(q) {
  const list = live(() => ask("dashboard/blocked", { q }), ({ items, more }) => [
    table(["pod", "why it waits"], items.map(([tenant, name, cause]) => [link("workload", name, tenant), cause]), "None."),
    more && h("p", { className: "dim" }, "There are more. Search for any other."),
  ]);
  return { ...list, card: card("Pods that cannot join the line yet", list.element) };
}
