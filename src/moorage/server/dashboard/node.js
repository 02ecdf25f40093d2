// One node: whether it may be switched off, its resources, and what is on it.

import { control, href, link, listed, pager } from "./address.js";
import { call } from "./api.js";
import { card, form, h, meter, show, table, text } from "./dom.js";
import { TRUSTED_MS } from "./drains.js";
import { polling } from "./polling.js";
import { amount, count, fullName, moment, resources } from "./words.js";
import { workloadLink, workloadList, workloadTable } from "./workloads.js";

const MOST_ROWS = 200;

export function nodePage(fleet, name) {
  const path = `nodes/${encodeURIComponent(name)}`;
  const [top, verdict, drain, rest] = [h("div", { className: "row" }), h("div", { role: "status", tabIndex: -1 }), h("div"), h("div", { className: "stack" })];
  const problem = h("p", { className: "bad", role: "alert" });
  const mayChange = fleet.caller.role !== "read-only";
  const isOurs = ({ owner }) => owner === (fleet.caller.tenant ? `${fleet.caller.tenant}.admin` : "admin");
  let [node, askedAt, isMissing, isUnanswered] = [null, -Infinity, false, false];

  const poll = polling(900, async () => {
    const started = performance.now();
    try {
      const [found, workloads] = await Promise.all([call("GET", path), workloadList({ node: name })]);
      if (isUnanswered) [problem.textContent, isUnanswered] = ["", false];
      [node, askedAt] = [found, started];
      show(top, heading(node));
      show(drain, holds(node, mayChange), blockers(node.drain));
      controls.hidden = node.holds.some(isOurs); // a second drain would wipe its reason and deadline
      show(rest, h("div", { className: "columns" }, accounts(node), node.devices.length > 0 && devices(node, workloads)), placed(workloads, node.orphans));
    } catch (error) {
      askedAt = -Infinity;
      if ((isMissing = error.status === 404)) {
        show(top, h("h1", null, name), text("bad", error.message));
        controls.hidden = true;
        [drain, rest].forEach((each) => show(each));
      }
    }
    judge();
  });

  function judge() {
    const isCurrent = !fleet.isLost && performance.now() - askedAt < TRUSTED_MS;
    show(verdict, h("p", { className: "verdict" }, isCurrent ? verdictOf(node) : text("dim", "Unknown: there is no recent answer.")));
  }

  // The focus goes to the verdict, so that a second Enter does nothing.
  async function change(method, owner, body, query = "") {
    problem.textContent = "";
    verdict.focus();
    await call(method, `${path}/holds/${encodeURIComponent(owner)}${query}`, body).catch((error) => {
      isUnanswered = !error.status || error.status >= 500;
      problem.textContent = isUnanswered ? "The server did not answer. Whether that worked will show above." : error.message;
    });
    await poll(true);
  }

  drain.onclick = async ({ target }) => {
    if (target.name !== "undrain") return;
    if (!isOurs({ owner: target.value }) && !confirm(`This hold is ${target.value}'s. Lift it?`)) return;
    await change("DELETE", target.value, undefined, target.dataset.gpu ? `?gpus=${target.dataset.gpu}` : "");
  };
  const controls = form(
    ({ reason, deadline, gpus }) => change("PUT", "admin", { reason, deadline: deadline.trim() || undefined, gpus: gpus.match(/[^\s,]+/g)?.map(Number) }),
    control("Reason", "reason", () => {}, { maxLength: 1024, size: 30 }),
    control("Deadline", "deadline", () => {}, { placeholder: "e.g. 2h", size: 7 }),
    control("Only GPUs", "gpus", () => {}, { placeholder: "e.g. 3,5", size: 7, pattern: "[0-9, ]*" }),
    h("button", { className: "primary" }, "Drain"),
  );
  show(top, h("h1", null, name));
  const content = [top, fleet.isKubernetes ? "" : card("May it be switched off?", verdict, drain, mayChange && controls, problem), rest];
  return { content, update: () => (judge(), (!isMissing || fleet.nodes.has(name)) && poll()) };
}

function heading(node) {
  const status = node.node.labels?.["@out-of-service"] ? "out of service" : node.status;
  const elsewhere = ["tenant", "address", "slurm", "kubernetes"].filter((key) => node.node[key]);
  return [
    h("h1", null, node.name),
    text(status === "ready" ? "good" : "bad", status),
    node.overbooked && text("bad", "overbooked"),
    elsewhere.map((key) => text("dim", `${key}: ${node.node[key]}`)),
    Object.entries(node.node.labels ?? {}).filter(([key]) => !key.startsWith("@")).map(([key, value]) => text("chip", `${key}=${value}`)),
    (node.node.taints ?? []).map((taint) => text("chip warn", taint)),
  ];
}

function verdictOf({ drain, gpu_holds }) {
  if (!drain && gpu_holds.length) return "No. Only some of its GPUs are held, so it may be given work at any moment.";
  if (!drain) return "No. It has no hold, so it may be given work at any moment.";
  if (drain.state === "drained") return text("good", "Yes. It is drained.");
  const deadline = Math.min(...drain.holds.map((hold) => hold.deadline ?? Infinity));
  const cutShort = deadline < Infinity && !(drain.expected_end <= deadline) && `, unless its deadline, ${moment(deadline)}, stops the work first`;
  return text("held", `Not yet. It is draining; expected end: ${moment(drain.expected_end)}`, cutShort, ".");
}

function holds(node, mayChange) {
  const lift = ({ owner, gpu = "" }) => h("button", { name: "undrain", value: owner, "data-gpu": gpu, "aria-label": `Undrain as ${owner}` }, "Undrain");
  const rows = [...node.holds, ...node.planned_holds, ...node.gpu_holds].map((hold) => [
    hold.owner, "gpu" in hold ? `GPU ${hold.gpu}` : "the node", hold.reason, moment(hold.at), moment(hold.deadline), mayChange && lift(hold),
  ]);
  return rows.length > 0 && table(["held by", "what", "reason", "begins", "deadline", ""], rows);
}

function blockers(drain) {
  const all = drain?.blockers ?? [];
  const rows = all.slice(0, MOST_ROWS).map((each) => [
    each.source === "books" ? link("workload", each.name, each.tenant) : fullName(each.tenant, each.name), each.source, each.reason, moment(each.deadline ?? "unbounded"),
  ]);
  return rows.length > 0 && [
    table(["blocker", "source", "why", "ends"], rows),
    all.length > rows.length && h("p", { className: "dim" }, `and ${count(all.length - rows.length)} more`),
  ];
}

function accounts({ allocatable, charged, untracked, free }) {
  const rows = resources(free).map((each) => [
    each,
    meter(charged[each], allocatable[each]),
    ...[allocatable, charged, untracked, free].map((amounts) => amount(each, amounts[each] ?? 0)),
  ]);
  return card("Resources", table(["resource", "", "allocatable", "charged", "untracked", "free"], rows, "It declares no resources."));
}

function devices(node, { items, total }) {
  const users = (index) => listed(items.filter((each) => each.gpus.includes(index)).map(workloadLink));
  const held = (index) => node.gpu_holds.some(({ gpu }) => gpu === index) && h("a", { href: href("drains") }, " (held)");
  const rows = node.devices.map((free, index) => [[`${index}`, held(index)], meter(1000 - free, 1000), count(1 - free / 1000), users(index)]);
  const isPartial = total > items.length && h("p", { className: "dim" }, "Only the workloads on this page of the list are named.");
  return card("GPUs", table(["device", "", "booked", "by"], rows), isPartial);
}

function placed(workloads, orphans) {
  const strays = orphans.length > 0 && h("p", { className: "bad" }, `These run there, and are not known to Moorage: ${orphans.join(", ")}`);
  return card("Workloads", workloadTable(workloads.items), pager(workloads), strays);
}
