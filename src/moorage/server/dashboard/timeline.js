// What runs and what is reserved, along one axis of time.

import { control, here, link, listed, nodeLink, pager } from "./address.js";
import { ask } from "./api.js";
import { card, h, table } from "./dom.js";
import { live, pageOf } from "./polling.js";
import { moment } from "./words.js";
import { endOf, stateName } from "./workloads.js";

const BEFORE = 0.25; // of the axis is the past

export function timelinePage() {
  const list = live(() => ask("dashboard/timeline", { q: here().values.q, page: here().values.page }), (found) => {
    const now = Date.now() / 1000;
    const spans = [
      ...found.reserved.map((each) => [link(each.is_gang ? "gang" : "workload", each.name, each.tenant), "set aside", each.nodes, each.start ?? now, each.end]),
      ...found.items.map((each) => [link(each.gang ? "gang" : "workload", each.gang ?? each.workload, each.tenant), stateName(each.state), each.gang ? [] : [each.node], each.booked_at ?? each.since, endOf(each)]),
    ];
    const ahead = Math.max(60, ...spans.map(([, , , start, end]) => (end || start) - now));
    const place = (at) => Math.min(Math.max(BEFORE + ((1 - BEFORE) * (at - now)) / ahead, 0), 1);
    const rows = spans.map(([name, state, nodes, start, end]) => {
      const bar = h("span", { className: state === "set aside" ? "planned" : "" });
      Object.assign(bar.style, { left: `${(100 * place(start)).toFixed(1)}%`, right: `${(100 - 100 * place(end || Infinity)).toFixed(1)}%` });
      return [name, state, listed(nodes.map(nodeLink)), start === now ? "when there is room" : moment(start), moment(end || "not known"), h("span", { className: "span", "aria-hidden": "true" }, bar)];
    });
    return [table(["what", "state", "nodes", "starts", "ends", `the line is now, and the right edge ${moment(now + ahead)}`], rows, "Nothing runs."), pager(found)];
  });
  return pageOf([card("Timeline", control("Name has", "q", list.update, { type: "search" }), list.element)], list);
}
