// Deployments with the progress of their updates, each service's workers, and the gateways.

import { here, href, link, listed, nodeLink } from "./address.js";
import { ask } from "./api.js";
import { card, facts, h, meter, table, text } from "./dom.js";
import { live, pageOf } from "./polling.js";
import { count, fullName, moment } from "./words.js";
import { workloadLink } from "./workloads.js";

const MOST = 200; // of each
const MOST_OPEN = 10; // services that are shown whole
const IS_BAD = ["failing", "stalled"];

const progress = ({ state, cause }) => [text(state === "ready" ? "good" : IS_BAD.includes(state) ? "bad" : "warn", state), cause && h("div", null, cause)];
const cutShort = (page) => page.next && h("p", { className: "dim" }, `These are the first ${MOST}. Search for any other.`);
const gatewaysOf = ({ tenant, name }, gateways) => gateways.filter((each) => each.service === name && each.tenant === tenant);

export function servicesPage() {
  const asked = () => Promise.all(["deployments", "services", "gateways"].map((kind) => ask(`v1/${kind}`, { limit: kind === "gateways" ? 5000 : MOST })));
  const all = live(asked, ([deployments, services, gateways]) => {
    const rolls = deployments.items.map((each) => [
      link("deployment", each.name, each.tenant), progress(each), `${each.revision}`, `${each.ready} of ${each.wanted}`, `${each.updated}`, meter(each.updated, each.wanted, false),
    ]);
    const brief = services.items.slice(MOST_OPEN).map((each) => [link("service", each.name, each.tenant), count(each.workers.length)]);
    return [
      card("Deployments", table(["deployment", "state", "revision", "ready", "updated", ""], rolls, "There are none."), cutShort(deployments)),
      services.items.slice(0, MOST_OPEN).map((each) => workerCard(each, gatewaysOf(each, gateways.items))),
      brief.length > 0 && card("More services", table(["service", "workers"], brief), cutShort(services)),
      gatewayCard(gateways.items),
    ];
  }, 1500);
  return pageOf([all.element], all);
}

async function serviceWithGateways(name, tenant) {
  const [service, { items }] = await Promise.all([ask(`v1/services/${encodeURIComponent(name)}`, { tenant }), ask("v1/gateways", { tenant, limit: 5000 })]);
  return [service, gatewaysOf(service, items)];
}

export function servicePage(fleet, name) {
  const { tenant } = here().values;
  const own = live(() => serviceWithGateways(name, tenant), ([service, gateways]) => [workerCard(service, gateways), gatewayCard(gateways)], 1500);
  return pageOf([own.element], own);
}

export function deploymentPage(fleet, name) {
  const { tenant } = here().values;
  const own = live(() => ask(`v1/deployments/${encodeURIComponent(name)}`, { tenant }), (found) => {
    const service = found.replicas.flatMap((each) => each.placements).find((each) => each.request.service)?.request.service;
    const replicas = found.replicas.slice(0, MOST).map((each) => [
      listed(each.placements.map(workloadLink)), `${each.revision}`, each.state, listed(each.placements.map(({ node }) => nodeLink(node))), each.cause,
    ]);
    const failures = found.failures.slice(0, MOST).map((each) => [each.replica, `${each.count}`, [each.cause, h("pre", null, each.last_lines.join("\n"))], moment(each.retry_at)]);
    return [
      card("Now", facts({
        state: progress(found), revision: `${found.revision}`, ready: `${found.ready} of ${found.wanted}`,
        updated: [`${found.updated} of ${found.wanted}`, meter(found.updated, found.wanted, false)], service: link("service", service, found.tenant),
      })),
      card("Replicas", table(["replica", "revision", "state", "node", "why"], replicas, "It has none."), cutShort({ next: found.replicas.length > MOST })),
      failures.length > 0 && card("Failures", table(["replica", "in a row", "cause", "next try"], failures)),
    ];
  }, 1000);
  return pageOf([h("h1", null, fullName(tenant, name)), own.element], own);
}

// A worker that has left the service is shown for as long as a gateway has requests open on it.
function workerCard({ tenant, name, workers }, gateways) {
  const sums = new Map(workers.map((each) => [each.workload, { ...each, in_flight: 0, requests: 0, errors: 0, blocks: 0, hits: 0 }]));
  for (const sent of gateways.flatMap((each) => each.traffic)) {
    if (!sums.has(sent.worker) && sent.in_flight) sums.set(sent.worker, { workload: sent.worker, node: sent.node, isLeaving: true });
    const own = sums.get(sent.worker);
    for (const key of own ? ["in_flight", "requests", "errors", "blocks", "hits"] : []) own[key] = (own[key] ?? 0) + sent[key];
  }
  const isUnknown = !gateways.length || gateways.some((each) => each.silent);
  const most = Math.max(1, ...[...sums.values()].map((each) => each.in_flight));
  const rows = [...sums.values()].slice(0, MOST).map((each) => [
    link("workload", each.workload, tenant), nodeLink(each.node), each.port && `${each.address ?? ""}:${each.port}`,
    each.isLeaving ? text("held", "finishing") : each.healthy === false ? text("bad", "failing") : each.healthy ? "healthy" : "unknown",
    ...(isUnknown ? ["unknown", "", "", "", ""] : [
      count(each.in_flight), meter(each.in_flight, most, false), count(each.requests),
      each.blocks ? `${Math.floor((100 * each.hits) / each.blocks)}%` : "", text(each.errors ? "bad" : "", count(each.errors)),
    ]),
  ]);
  const headings = ["worker", "node", "address", "health", "in flight", "", "requests", "cache hits", "errors"];
  return card(h("a", { href: href("service", name, { tenant }) }, fullName(tenant, name)), table(headings, rows, "No worker is in service."), cutShort({ next: sums.size > MOST }));
}

function gatewayCard(gateways) {
  const rows = gateways.slice(0, MOST).map((each) => [
    each.name,
    link("service", each.service, each.tenant),
    count(each.nodes.length),
    each.silent ? text("bad", "silent; it blocks drains") : count(each.traffic.reduce((sum, { in_flight }) => sum + in_flight, 0)),
  ]);
  return card("Gateways", table(["gateway", "service", "nodes", "in flight"], rows, "None follows this server."), cutShort({ next: gateways.length > MOST }));
}
