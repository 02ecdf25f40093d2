// What each team uses, against its guarantee and its quota: now, and day by day.

import { pager, teamLink } from "./address.js";
import { ask } from "./api.js";
import { card, h, meter, table, text } from "./dom.js";
import { live, pageOf } from "./polling.js";
import { queueOf } from "./queue.js";
import { amount, byName, count, resources } from "./words.js";
import { workloadList, workloadTable } from "./workloads.js";

const DAYS = 30;
const DAY = 86400;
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
  return [resource, amount(resource, used), limit > 0 && meter(used, limit, false), [shown(share.guaranteed), share.is_shrunk && text("bad", " (shrunk)")], shown(share.borrowed), shown(share.quota)];
}

const HEADINGS = ["resource", "used", "", "guaranteed", "borrowed", "quota"];

export function shareTable(share) {
  const all = resources({ ...share.used, ...share.guaranteed, ...share.quota });
  return table(HEADINGS, all.map((resource) => shareRow(share, resource)), "It holds nothing, and has no limits.");
}

// A bar for each day's mean use, and a line at today's guarantee.
function days(share, usage) {
  const [resource, today] = [mainResource(share), Math.floor(usage.at / DAY)];
  const means = Array.from({ length: DAYS }, (_, index) => {
    const start = (today - DAYS + 1 + index) * DAY;
    const day = new Date(start * 1000).toISOString().slice(0, 10);
    const hours = usage.byTeam.get(`${share.name}/${day}`)?.[resource] ?? 0;
    return [day, (hours * (UNITS[resource] ?? 1) * 3600) / Math.max(Math.min(usage.at - start, DAY), 1)];
  });
  const guaranteed = share.guaranteed[resource] ?? 0;
  const most = Math.max(guaranteed, ...means.map(([, mean]) => mean));
  const sized = (element, value) => ((element.style.height = `${(100 * value) / (most || 1)}%`), element);
  const bars = means.map(([day, mean]) => sized(h("span", { title: `${day}: ${amount(resource, mean)} ${resource}` }), mean));
  const label = `${resource} on each of the last ${DAYS} days: at most ${amount(resource, Math.max(...means.map(([, mean]) => mean)))}`;
  return h("span", { className: "days", role: "img", "aria-label": label }, bars, guaranteed > 0 && sized(h("i"), guaranteed));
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

const CAPTION = `Each bar is a day's mean, in UTC, for the last ${DAYS}. The line is the guarantee as it is now.`;

export function teamsPage() {
  const usage = usageOf(null, () => list.update(true));
  const list = live(() => ask("v1/shares"), ({ items }) => {
    const rows = items.sort((a, b) => byName(a.name ?? "", b.name ?? "")).slice(0, MOST_TEAMS).map((share) =>
      [teamLink(share.name) ?? "no team", ...shareRow(share, mainResource(share)), count(share.queued), days(share, usage)]);
    return [
      table(["team", ...HEADINGS, "queued", "by day"], rows, "No team has anything yet."),
      h("p", { className: "dim" }, CAPTION, items.length > MOST_TEAMS && ` These are the first ${MOST_TEAMS} teams. Search for any other.`),
    ];
  });
  return pageOf([card("Teams", list.element)], list);
}

export function teamPage(fleet, name) {
  const usage = usageOf(name, () => share.update(true));
  const share = live(() => ask("v1/shares", { tenant: name }), ({ items }) => {
    const own = items.find((each) => each.name === name);
    return own ? [shareTable(own), h("div", { className: "wide" }, days(own, usage)), h("p", { className: "dim" }, CAPTION)] : "It holds nothing.";
  });
  const line = queueOf({ tenant: name, page: "" });
  const list = live(() => workloadList({ tenant: name }), (found) => [workloadTable(found.items), pager(found)]);
  return pageOf([h("h1", null, name), card("Its share", share.element), card("In line", line.element), card("Workloads", list.element)], share, line, list);
}
