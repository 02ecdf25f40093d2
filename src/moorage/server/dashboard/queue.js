// What waits and why, and whether a workload would fit.

import { call } from "./api.js";
import { card, field, form, h, meter, nodeLink, show, table, text } from "./dom.js";
import { polling } from "./polling.js";
import { count, fullName, moment, request } from "./words.js";

const ASKED = { cpu: "4", memory: "16Gi", disk: "", gpu: "0.5", selector: "zone in (a,b)", tolerations: "", tenant: "" };

export function queuePage(fleet) {
  const [waiting, answer] = [h("div"), h("div", { role: "status" })];

  const poll = polling(2000, async () => {
    const demands = (await call("GET", "queue").catch(() => null))?.items;
    const rows = demands?.map(({ example, count: many, since, refusal }) => [
      fullName(example.tenant, example.name) + (many > 1 ? ` and ${count(many - 1)} like it` : ""),
      request(example),
      moment(since),
      [refusal.message, !refusal.retryable && h("div", { className: "bad" }, "It would fit no node, even an empty one.")],
    ]);
    if (rows) show(waiting, table(["workload", "request", "queued", "why it waits"], rows, "Nothing waits."));
  });

  async function ask(given) {
    const workload = Object.fromEntries(Object.entries(given).map(([key, value]) => [key, value.trim()]).filter(([, value]) => value));
    try {
      show(answer, funnel(await call("POST", "explain", workload)));
    } catch (error) {
      show(answer, h("p", { className: "bad" }, error.message));
    }
  }

  const fields = Object.entries(ASKED)
    .filter(([name]) => name !== "tenant" || !fleet.caller.tenant)
    .map(([name, placeholder]) => field(name, h("input", { name, placeholder, size: name === "selector" ? 18 : 7 })));
  const question = form(ask, fields, h("button", { className: "primary" }, "Ask"));
  return { content: [card("The queue", waiting), card("Would this fit, and where?", question, answer)], update: () => poll() };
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
