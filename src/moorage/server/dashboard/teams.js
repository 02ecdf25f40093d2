// What each team uses, against its guarantee and its quota: now, while the page is open, and day by day.

import { pager, teamLink } from "./address.js";
import { ask } from "./api.js";
import { card, h, meter, table, text } from "./dom.js";
import { live, pageOf } from "./polling.js";
import { queueOf } from "./queue.js";
import { amount, byName, count, resources } from "./words.js";
import { workloadList, workloadTable } from "./workloads.js";

const DAYS = 30;
const DAY = 86400;
const SAMPLES = 60; // of the use while the page is open
const MOST_TEAMS = 200;
const UNITS = { cpu: 1000, gpu: 1000, memory: 2 ** 30, disk: 2 ** 30 }; // of an hour of use

// The resource that a team is measured by.
function mainResource({ guaranteed, quota, used }) {
  const having = [guaranteed, quota, used].find((amounts) => Object.keys(amounts).some((each) => each !== "workloads")) ?? { cpu: 0 };
  return "gpu" in having ? "gpu" : resources(having).find((each) => each !== "workloads");
}

function shareRow(share, resource) {
  const [used, limit] = [share.used[resource] ?? 0, share.guaranteed[resource] ?? share.quota[resource]];
  const shown = (amounts) => (resource in amounts ? amount(resource, amounts[resource]) : "");
  return [resource, amount(resource, used), limit > 0 && meter(used, limit, false), [shown(share.guaranteed), share.is_shrunk && resource in share.guaranteed && text("bad", " (shrunk)")], shown(share.borrowed), shown(share.quota)];
}

const HEADINGS = ["resource", "used", "", "guaranteed", "borrowed", "quota"];

export function shareTable(share) {
  const all = resources({ ...share.used, ...share.guaranteed, ...share.quota });
  return table(HEADINGS, all.map((resource) => shareRow(share, resource)), "It holds nothing, and has no limits.");
}

function days(share, usage) {
  const [resource, today] = [mainResource(share), Math.floor(usage.at / DAY)];
  const means = Array.from({ length: DAYS }, (_, index) => {
    const start = (today - DAYS + 1 + index) * DAY;
    const day = new Date(start * 1000).toISOString().slice(0, 10);
    const hours = usage.byTeam.get(`${share.name}/${day}`)?.[resource] ?? 0;
    return [day, (hours * (UNITS[resource] ?? 1) * 3600) / Math.max(Math.min(usage.at - start, DAY), 1)];
  });
  return chart(share, means, `on each of the last ${DAYS} days`);
}

// Returns a function that notes a share's use, and draws all that it has noted of that team.
function recorder() {
  const byTeam = new Map();
  return (share) => {
    const samples = [...(byTeam.get(share.name) ?? Array(SAMPLES).fill(["", {}])), [new Date().toLocaleTimeString(), share.used]].slice(-SAMPLES);
    byTeam.set(share.name, samples);
    return chart(share, samples.map(([at, used]) => [at, used[mainResource(share)] ?? 0]), "since this page was opened");
  };
}

// A bar for each time and use, and a line at the guarantee.
function chart(share, uses, period) {
  const resource = mainResource(share);
  const [guaranteed, peak] = [share.guaranteed[resource] ?? 0, Math.max(...uses.map(([, use]) => use))];
  const sized = (element, value) => ((element.style.height = `${(100 * value) / (Math.max(guaranteed, peak) || 1)}%`), element);
  const bars = uses.map(([at, use]) => sized(h("span", { title: at && `${at}: ${amount(resource, use)} ${resource}` }), use));
  const label = `${resource} ${period}: at most ${amount(resource, peak)}`;
  return h("span", { className: "chart", role: "img", "aria-label": label }, bars, guaranteed > 0 && sized(h("i"), guaranteed));
}

// Usage reads every workload from the store, so it is asked for once.
function usageOf(tenant, arrived) {
  const usage = { at: Date.now() / 1000, byTeam: new Map() };
  ask("v1/usage", { by: "tenant,day", since: `${DAYS}d`, tenant }, 60000).then(({ at, rows }) => {
    Object.assign(usage, { at, byTeam: new Map(rows.map(({ group, hours }) => [`${group.tenant}/${group.day}`, hours])) });
    arrived();
  }, () => {});
  return usage;
}

const caption = (usage) => `“Lately” gets a bar at each refresh of this page. ${usage ? `“By day” has the means of the last ${DAYS} days, in UTC. ` : ""}The line is the guarantee as it is now.`;

export function teamsPage(fleet) {
  const [usage, lately] = [!fleet.isKubernetes && usageOf(null, () => list.update(true)), recorder()];
  const list = live(() => ask("v1/shares"), ({ items }) => {
    const rows = items.sort((a, b) => byName(a.name ?? "", b.name ?? "")).slice(0, MOST_TEAMS).map((share) =>
      [teamLink(share.name) ?? "no team", ...shareRow(share, mainResource(share)), count(share.queued), lately(share), usage && days(share, usage)]);
    return [
      table(["team", ...HEADINGS, "queued", "lately", usage ? "by day" : ""], rows, "No team has anything yet."),
      h("p", { className: "dim" }, caption(usage), items.length > MOST_TEAMS && ` These are the first ${MOST_TEAMS} teams. Search for any other.`),
    ];
  });
  return pageOf([card("Teams", list.element)], list);
}

export function teamPage(fleet, name) {
  const [usage, lately] = [!fleet.isKubernetes && usageOf(name, () => share.update(true)), recorder()];
  const share = live(() => ask("v1/shares", { tenant: name }), ({ items }) => {
    const own = items.find((each) => each.name === name);
    if (!own) return "It holds nothing.";
    const charts = h("div", { className: "columns wide" }, h("div", null, "Lately", lately(own)), usage && h("div", null, "By day", days(own, usage)));
    return [shareTable(own), charts, h("p", { className: "dim" }, caption(usage))];
  });
  const line = queueOf({ tenant: name, page: "" });
  const list = live(() => workloadList({ tenant: name }), (found) => [workloadTable(found.items), pager(found)]);
  return pageOf([h("h1", null, name), card("Its share", share.element), card("In line", line.element), card("Workloads", list.element)], share, line, list);
}
