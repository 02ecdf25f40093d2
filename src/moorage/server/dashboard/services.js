// Each service's workers with their load, and the gateways.

import { call } from "./api.js";
import { card, h, meter, nodeLink, show, table, text } from "./dom.js";
import { polling } from "./polling.js";
import { count, fullName } from "./words.js";

export function servicesPage() {
  const content = h("div", { className: "stack" });
  const poll = polling(1500, async () => {
    const answers = await Promise.all([call("GET", "services"), call("GET", "gateways")]).catch(() => null);
    if (!answers) return;
    const [services, gateways] = answers.map((page) => page.items);
    const none = card("Services", h("p", { className: "dim" }, "No workload names a service."));
    show(content, services.length ? services.map(service) : none, gatewayCard(gateways));
  });
  return { content: [content], update: () => poll() };
}

function service({ tenant, name, workers }) {
  const most = Math.max(1, ...workers.map((each) => each.in_flight));
  const rows = workers.map((each) => [
    each.workload, nodeLink(each.node), `${each.address ?? ""}:${each.port}`,
    each.healthy === false ? text("bad", "failing") : each.healthy ? "healthy" : "unknown",
    count(each.in_flight), meter(each.in_flight, most, false),
  ]);
  return card(fullName(tenant, name), table(["worker", "node", "address", "health", "in flight", ""], rows, "No worker is in service."));
}

function gatewayCard(gateways) {
  const rows = gateways.map((each) => [
    each.name,
    fullName(each.tenant, each.service),
    count(each.nodes.length),
    each.silent ? text("bad", "silent; it blocks drains") : count(each.traffic.reduce((sum, { in_flight }) => sum + in_flight, 0)),
  ]);
  return card("Gateways", table(["gateway", "service", "nodes", "in flight"], rows, "None follows this server."));
}
