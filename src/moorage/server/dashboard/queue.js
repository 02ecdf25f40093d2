// What waits and why, and whether a workload would fit.

import { control, here, link, listed, nodeLink, pager } from "./address.js";
import { ask, call } from "./api.js";
import { card, form, h, meter, show, table, text } from "./dom.js";
import { live, pageOf } from "./polling.js";
import { count, moment, request } from "./words.js";
import { blockedPods } from "./workloads.js";

const ASKED = { cpu: "4", memory: "16Gi", disk: "", gpu: "0.5", selector: "zone in (a,b)", tolerations: "", tenant: "" };
const HIDDEN = "another tenant's workload";

const awaited = ({ waits_for }) => listed(waits_for.map(([tenant, name]) => (name === HIDDEN ? name : link("workload", name, tenant))));

export function waitFacts(waiting) {
  return waiting && {
    "place in line": count(waiting.position),
    "why it waits": waiting.message,
    "expected start": moment(waiting.expected_start ?? "not known"),
    "waits for": waiting.waits_for.length > 0 && awaited(waiting),
  };
}

function why(entry) {
  const { message, held, reserved } = entry;
  const nodes = reserved && [listed(reserved.nodes.map(nodeLink)), reserved.count > reserved.nodes.length && ` and ${count(reserved.count - reserved.nodes.length)} more`];
  return [
    message,
    held > 0 && h("div", { className: "held" }, `Drains hold ${count(held)} of the nodes that could take it.`),
    reserved && h("div", { className: "good" }, "Room is set aside for it on ", nodes, "."),
    entry.waits_for.length > 0 && h("div", { className: "dim" }, "It waits for ", awaited(entry), "."),
  ];
}

// `fixed` narrows it, as to one team.
export function queueOf(fixed = {}) {
  return live(() => ask("dashboard/queue", { page: here().values.page, ...fixed }), ({ items, more }) => {
    const rows = items.map((each) => [
      count(each.position), link(each.is_gang ? "gang" : "workload", each.name, each.tenant),
      (each.is_gang ? `${count(each.members)} × ` : "") + request(each.request), moment(each.since), moment(each.expected_start ?? each.reserved?.start), why(each),
    ]);
    const rest = "page" in fixed ? more && h("p", { className: "dim" }, "More wait behind these.") : pager({ more });
    return [table(["place", "workload", "request", "queued", "expected start", "why it waits"], rows, "Nothing waits."), rest];
  });
}

export function queuePage(fleet) {
  const [line, answer] = [queueOf(), h("div", { role: "status" })];

  async function explain(given) {
    const workload = Object.fromEntries(Object.entries(given).map(([key, value]) => [key, value.trim()]).filter(([, value]) => value));
    try {
      show(answer, funnel(await call("POST", "explain", workload)));
    } catch (error) {
      show(answer, h("p", { className: "bad" }, error.message));
    }
  }

  const fields = Object.entries(ASKED)
    .filter(([name]) => name !== "tenant" || !fleet.caller.tenant)
    .map(([name, example]) => control(name, name, () => {}, { placeholder: example && `e.g. ${example}`, size: name === "selector" ? 20 : 8 }));
  const question = form(explain, fields, h("button", { className: "primary" }, "Ask"));
  const blocked = fleet.isKubernetes ? [blockedPods()] : [];
  return pageOf([card("The queue", line.element), ...blocked.map((each) => each.card), card("Would this fit, and where?", question, answer)], line, ...blocked);
}

function funnel({ placement, refusal, checked, reasons, verdicts }) {
  const examples = (verdict) => {
    const names = Object.keys(verdicts).filter((name) => verdicts[name] === verdict);
    return [names.slice(0, 5).map((name, index) => [index > 0 && ", ", nodeLink(name)]), names.length > 5 && ", …"];
  };
  let left = checked;
  const rows = [["all nodes", "", count(left), meter(left, checked, false), ""]];
  for (const [reason, dropped] of Object.entries(reasons)) {
    left -= dropped;
    rows.push([reason, count(dropped), count(left), meter(left, checked, false), examples(reason)]);
  }
  if (left) rows.push([text("good", "fits"), "", count(left), meter(left, checked, false), examples("fits")]);
  const devices = placement?.gpus.length ? `, GPU ${placement.gpus.join(", ")}` : "";
  const verdict = placement ? text("good", "Yes, on ", nodeLink(placement.node), `${devices}.`) : text("bad", `No: ${refusal.message}.`);
  return [h("p", { className: "verdict" }, verdict), table(["filter", "rules out", "left", "", "such as"], rows)];
}
