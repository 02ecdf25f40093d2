// The first page: the totals, the map, and the drains.

import { card, field, h, meter, nodeLink, show, table, text } from "./dom.js";
import { eventTable } from "./events.js";
import { FleetMap, LEGEND } from "./map.js";
import { amount, byName, count, counts, resources } from "./words.js";

const USUAL_GROUPS = ["zone", "topology.kubernetes.io/zone", "rack", "gpu_model"];
const chosen = { group: null, filter: "" }; // kept from one visit to the next

export function fleetPage(fleet) {
  const [tiles, below] = [h("div", { className: "tiles" }), h("div", { className: "columns" })];
  const choose = (key) => (event) => ((chosen[key] = event.target.value), update());
  const group = h("select", { onchange: choose("group") });
  const filter = h("input", { type: "search", value: chosen.filter, placeholder: "name or key=value", oninput: choose("filter") });
  const map = new FleetMap(fleet);
  let layout;

  function update() {
    if (layout !== fleet.layout) {
      layout = fleet.layout;
      const keys = new Set();
      for (const node of fleet.nodes.values()) for (const key of node.labels.keys()) keys.add(key);
      show(group, h("option", { value: "" }, "nothing"), [...keys].sort().map((key) => h("option", { value: key }, key)));
      group.value = keys.has(chosen.group) ? chosen.group : "";
      if (chosen.group === null) group.value = USUAL_GROUPS.find((key) => keys.has(key)) ?? "";
    }
    show(tiles, totals(fleet));
    show(below, attention(fleet), card("Recent events", eventTable(fleet.events.slice(0, 6))));
    map.draw(group.value, chosen.filter.trim());
  }

  const controls = h("div", { className: "row" }, field("Group by", group), field("Find", filter), legend());
  return { content: [tiles, h("section", { className: "card" }, controls, map.canvas, map.readout), below], update };
}

function totals({ summary, stranded, slurm, nodes }) {
  const tile = (name, value, ...notes) => h("div", { className: "card" }, text("dim", name), h("strong", null, value), notes);
  const { ready, ...unwell } = summary.nodes;
  const { ended, queued, ...placed } = summary.workloads;
  const shown = resources(summary.allocatable).filter((each) => summary.allocatable[each] > 0).slice(0, 6);
  return [
    tile("nodes", count(nodes.size), text("dim", counts({ ...unwell, ...summary.drains }) || (ready ? "all ready" : "")),
      summary.braked.length > 0 && h("p", { className: "bad" }, "mass silence: none goes down")),
    tile("workloads", count(Object.values(placed).reduce((a, b) => a + b)),
      queued ? h("a", { href: "#/queue" }, `${count(queued)} waiting`) : text("dim", "none waiting")),
    shown.map((each) => {
      const [charged, all] = [summary.charged[each], summary.allocatable[each]];
      const note = text("dim", `${amount(each, charged)} of ${amount(each, all)}`);
      return tile(each, `${Math.round((100 * charged) / all)}%`, meter(charged, all), note);
    }),
    stranded !== null && tile("stranded gpu", amount("gpu", stranded), text("dim", "free, but of no use to recent requests")),
    slurm && tile("Slurm nodes", count(slurm.total), text("dim", counts({ ...slurm, total: 0 }))),
  ];
}

function attention({ nodes, isLost }) {
  const out = [...nodes.values()].filter((node) => node.drain || node.status !== "ready");
  const urgency = (node) => (node.status !== "ready" ? 0 : node.drain === "drained" ? 2 : 1);
  out.sort((a, b) => urgency(a) - urgency(b) || byName(a.name, b.name));
  const verdict = ({ drain }) =>
    isLost ? "unknown" : drain === "drained" ? text("good", "yes, drained") : drain ? text("held", "not yet, draining") : "no hold";
  const rows = out.slice(0, 100).map((node) => [
    nodeLink(node.name),
    text(node.status === "ready" ? "" : "bad", node.status),
    count(node.workloads),
    verdict(node),
  ]);
  return card(
    "Out of service",
    table(["node", "status", "workloads", "may it go?"], rows, "Every node is ready, and none is held."),
    out.length > rows.length && h("p", { className: "dim" }, `and ${count(out.length - rows.length)} more`),
  );
}

function legend() {
  const entries = LEGEND.map(([name, colour]) => {
    const swatch = h("i");
    swatch.style.background = `var(--${colour})`;
    return h("span", null, swatch, name);
  });
  return h("div", { className: "row legend" }, "tightest resource:", entries);
}
