// Every drain, of a node or of some of its GPUs, begun or planned.

import { here, nodeLink, pager } from "./address.js";
import { ask } from "./api.js";
import { card, h, show, table, text } from "./dom.js";
import { live, polling } from "./polling.js";
import { count, moment } from "./words.js";
import { stateOf, workloadLink } from "./workloads.js";

export const TRUSTED_MS = 5000; // for which "drained" is shown, from when it was asked

export function drainsPage(fleet) {
  const list = h("div");
  let [found, askedAt] = [null, -Infinity];
  const poll = polling(2000, async () => {
    const started = performance.now();
    [found, askedAt] = await ask("dashboard/drains", { page: here().values.page }).then((answer) => [answer, started], () => [found, -Infinity]);
    draw();
  });

  function draw() {
    const isCurrent = !fleet.isLost && performance.now() - askedAt < TRUSTED_MS;
    const rows = found?.items.map((each) => {
      const holds = [...each.holds, ...each.planned];
      const lines = (words) => holds.map((hold) => h("div", null, words(hold)));
      const state = !isCurrent ? "unknown" : each.state === "active" ? "planned" : text(each.state === "drained" ? "good" : "held", each.state);
      return [
        nodeLink(each.node), each.gpus.length ? `GPU ${each.gpus.join(", ")}` : "the node", state,
        lines((hold) => hold.owner), lines((hold) => hold.reason), lines((hold) => moment(hold.at)), lines((hold) => moment(hold.deadline)),
        count(each.blockers), moment(each.expected_end),
      ];
    });
    if (rows) show(list, table(["node", "what", "state", "held by", "reason", "begins", "deadline", "blockers", "ends by itself"], rows, fleet.caller.tenant ? "None of your nodes is held." : "No node is held."), pager(found));
  }
  if (!fleet.caller.tenant) return { content: [card("Drains", list)], update: () => (draw(), poll()) };

  // A tenant may not see a shared node's holds, only what they mean for its own work.
  const leaving = live(() => ask("dashboard/leaving"), ({ items, total }) => [
    table(["workload", "state", "node", "is stopped"], items.map((each) => [workloadLink(each), stateOf(each), nodeLink(each.node), moment(each.stop_by ?? each.drain_at ?? "no deadline")]), "None is on a node that is being drained."),
    total > items.length && h("p", { className: "dim" }, `and ${count(total - items.length)} more`),
  ]);
  return { content: [card("Your workloads that must leave", leaving.element), card("Drains of your own nodes", list)], update: () => (draw(), poll(), leaving.update()) };
}
