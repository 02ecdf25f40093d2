// The first page: the totals, the map, and the drains. A tenant's begins with its share and its workloads.

import { control, here, href, nodeLink } from "./address.js";
import { card, h, meter, show, table, text } from "./dom.js";
import { eventTable } from "./events.js";
import { FleetMap, LEGEND } from "./map.js";
import { live } from "./polling.js";
import { shareTable } from "./teams.js";
import { amount, count, counts, percent, resources } from "./words.js";
import { workloadList, workloadTable } from "./workloads.js";

const USUAL_GROUPS = ["rack", "zone", "topology.kubernetes.io/zone", "gpu_model"];
const MOST_ROWS = 10;

export function fleetPage(fleet) {
  const [tiles, share, below] = [h("div", { className: "tiles" }), h("div", { className: "stack" }), h("div", { className: "columns" })];
  const controls = [
    control("Group by", "group", update, { choices: [] }),
    control("Colour by", "colour", update, { choices: [] }),
    control("Sort by", "sort", update, { choices: [["", "name"], ["load", "fullest"]] }),
    control("Find", "find", update, { type: "search", placeholder: "name or key=value" }),
  ];
  const [group, colour] = controls.map((each) => each.lastChild);
  const map = new FleetMap(fleet);
  const mapCard = h("section", { className: "card" }, h("div", { className: "row" }, controls), legend(), map.canvas, map.readout);
  const { tenant } = fleet.caller;
  const own = tenant && live(workloadList, ({ items, total }) => [
    workloadTable(items.slice(0, MOST_ROWS)),
    total > MOST_ROWS && h("p", null, h("a", { href: href("workloads") }, `All ${count(total)}`)),
  ]);
  let layout;

  function update() {
    const { values } = here();
    if (layout !== fleet.layout) {
      layout = fleet.layout;
      const keys = new Set();
      for (const node of fleet.nodes.values()) for (const key of node.labels.keys()) if (key[0] !== "@") keys.add(key);
      show(group, h("option", { value: "-" }, "nothing"), [...keys].sort().map((key) => h("option", { value: key }, key)));
      show(colour, h("option", { value: "" }, "the tightest"), resources(fleet.summary.allocatable).map((each) => h("option", { value: each }, each)));
      group.value = [values.group ?? USUAL_GROUPS.find((key) => keys.has(key))].find((key) => keys.has(key)) ?? "-";
      colour.value = Object.hasOwn(fleet.summary.allocatable, values.colour) ? values.colour : "";
    }
    show(tiles, totals(fleet));
    show(share, fleet.share && card(h("a", { href: href("team", tenant) }, `${tenant}'s share`), shareTable(fleet.share)));
    show(below, (fleet.nodes.size > 0 || !tenant) && attention(fleet), card("Recent events", eventTable(fleet.events)));
    mapCard.hidden = Boolean(tenant) && !fleet.nodes.size;
    map.draw({ group: group.value, colour: colour.value, sort: values.sort, find: (values.find ?? "").trim().toLowerCase() });
    if (own) own.update();
  }

  return { content: [tiles, share, own ? card("Workloads", own.element) : "", mapCard, below], update };
}

function totals({ summary, stranded, slurm, nodes, caller, isKubernetes }) {
  const tile = (name, value, ...notes) => h("div", { className: "card" }, text("dim", name), h("strong", null, value), notes);
  const { ready, ...unwell } = summary.nodes;
  const { ended, queued, ...placed } = summary.workloads;
  const shown = resources(summary.allocatable).filter((each) => summary.allocatable[each] > 0).slice(0, 6);
  return [
    tile(caller.tenant ? "own nodes" : "nodes", count(nodes.size), text("dim", counts({ ...unwell, ...summary.drains }) || (ready && !isKubernetes ? "all ready" : "")),
      summary.braked.length > 0 && h("p", { className: "bad" }, "mass silence: none goes down")),
    tile("workloads", h("a", { href: href("workloads") }, count(Object.values(placed).reduce((a, b) => a + b))),
      queued ? h("a", { href: href("queue") }, `${count(queued)} waiting`) : text("dim", "none waiting")),
    shown.map((each) => {
      const [charged, all] = [summary.charged[each], summary.allocatable[each]];
      const note = text("dim", `${amount(each, charged)} of ${amount(each, all)}`);
      return tile(caller.tenant ? `${each} of own nodes` : each, percent(charged, all), meter(charged, all), note);
    }),
    stranded !== null && tile("stranded gpu", amount("gpu", stranded), text("dim", "free, but of no use to recent requests")),
    slurm && tile("Slurm nodes", count(slurm.total), text("dim", counts({ ...slurm, total: 0 }))),
  ];
}

function attention({ nodes, isLost, isKubernetes }) {
  const out = [...nodes.values()].filter((node) => node.drain || node.status !== "ready");
  const urgency = (node) => (node.status !== "ready" ? 0 : node.drain === "drained" ? 2 : 1);
  out.sort((a, b) => urgency(a) - urgency(b) || (a.order < b.order ? -1 : 1));
  const verdict = ({ drain }) =>
    isLost ? "unknown" : drain === "drained" ? text("good", "yes, drained") : drain ? text("held", "not yet, draining") : "no hold";
  const rows = out.slice(0, 100).map((node) => [
    nodeLink(node.name),
    text(node.status === "ready" ? "" : "bad", node.status),
    count(node.workloads),
    ...(isKubernetes ? [] : [verdict(node)]),
  ]);
  return card(
    "Out of service",
    table(["node", "status", "workloads", ...(isKubernetes ? [] : ["may it go?"])], rows, "Every node is ready, and none is held."),
    out.length > rows.length && h("p", { className: "dim" }, `and ${count(out.length - rows.length)} more`),
  );
}

function legend() {
  const entries = [...LEGEND, ["a GPU, filled as far as it is booked", "device"]].map(([name, colour]) => {
    const swatch = h("i", { className: colour });
    swatch.style.backgroundColor = `var(--${colour})`;
    return h("span", null, swatch, name);
  });
  return h("div", { className: "row legend" }, entries);
}
