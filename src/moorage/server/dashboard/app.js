// Signs in, follows the feed, and shows the page that the address names.
// A page is a function of the fleet. It returns its `content`, and `update`, which each frame calls.

import { here, href, setOpenable } from "./address.js";
import { call, frames, token } from "./api.js";
import { card, field, form, h } from "./dom.js";
import { drainsPage } from "./drains.js";
import { eventsPage } from "./events.js";
import { fleetPage } from "./fleet.js";
import { nodePage } from "./node.js";
import { queuePage } from "./queue.js";
import { deploymentPage, servicePage, servicesPage } from "./services.js";
import { teamPage, teamsPage } from "./teams.js";
import { timelinePage } from "./timeline.js";
import { gangPage, workloadPage } from "./workload.js";
import { searchPage, setKubernetes, workloadsPage } from "./workloads.js";

const PAGES = new Map(Object.entries({
  workloads: workloadsPage, queue: queuePage, timeline: timelinePage, teams: teamsPage, services: servicesPage,
  drains: drainsPage, events: eventsPage, search: searchPage,
  node: nodePage, workload: workloadPage, gang: gangPage, team: teamPage, service: servicePage, deployment: deploymentPage,
}));
const READERS = ["admin", "read-only", "tenant"];
const NOT_IN_KUBERNETES = ["#/services", "#/drains"];
const LARGE_FRAME = 2000; // nodes. Such a frame is read, taken and shown in separate tasks, so that the page answers

const [main, nav, search, who, lost] = ["main", "nav", "[role=search]", "#who", "#lost"].map((each) => document.querySelector(each));
let fleet, page, session;

function signIn(problem = "") {
  session?.abort();
  token.clear();
  fleet = page = undefined;
  nav.hidden = search.hidden = lost.hidden = true;
  who.replaceChildren();
  const input = h("input", { type: "password", name: "secret", required: true, autocomplete: "off" });
  const submit = ({ secret }) => (/^[!-~]+$/.test(secret.trim()) ? start(secret.trim()) : signIn("That is not a token."));
  const box = card(
    "Sign in",
    form(submit, field("Token", input), h("button", { className: "primary" }, "Sign in")),
    h("p", { className: "bad", role: "alert" }, problem),
    h("p", { className: "dim" }, "For a server, make one with: moorage token create read-only"),
  );
  box.classList.add("narrow");
  main.replaceChildren(box);
  input.focus();
}

async function start(secret) {
  token.set(secret);
  session?.abort();
  const { signal } = (session = new AbortController());
  let heard;
  while (!signal.aborted) {
    try {
      const caller = await call("GET", "whoami");
      if (!READERS.includes(caller.role)) return signIn(`A token of the role ${caller.role} may not look at the fleet.`);
      for await (const frame of frames(signal)) {
        [heard, lost.hidden] = [new Date(), true];
        for (const step of [take, present]) {
          if (frame.nodes.length > LARGE_FRAME) await new Promise((resolve) => setTimeout(resolve));
          signal.throwIfAborted();
          step(frame, caller);
        }
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) return signIn("The server does not accept that token.");
      const since = heard ? ` What is shown is from ${heard.toLocaleTimeString()}.` : "";
      const said = error.status === 503 ? ` It says: ${error.message}.` : "";
      [lost.textContent, lost.hidden] = [`Lost the server, and trying again.${said}${since}`, false];
      if (fleet) doubt();
      page?.update();
      await new Promise((resolve) => setTimeout(resolve, 1000));
    }
  }
}

// "Drained" is true only for as long as the server keeps saying so.
function doubt() {
  const { drained, draining, held = 0 } = { draining: 0, drained: 0, ...fleet.summary.drains };
  Object.assign(fleet, { isLost: true, summary: { ...fleet.summary, drains: { held: held + drained + draining } } });
  for (const node of fleet.nodes.values()) {
    if (node.drain) fleet.changed.add(Object.assign(node, { drain: "held" }).name);
  }
}

function take({ described, nodes, removed, ...rest }, caller) {
  fleet ??= { caller, nodes: new Map(), layout: 0, changed: new Set() };
  Object.assign(fleet, rest, { isLost: false });
  if (!removed) fleet.nodes.clear();
  if (!removed || removed.length || described.length) fleet.layout++;
  for (const name of removed ?? []) fleet.nodes.delete(name);
  for (const [name, labels] of described) {
    const order = name.replace(/\d+/g, (digits) => digits.padStart(12, "0")); // far quicker to sort by than a collator
    fleet.nodes.set(name, { ...fleet.nodes.get(name), name, order, labels: new Map(Object.entries(labels)) });
  }
  for (const [name, status, drain, workloads, percents, devices] of nodes) {
    const node = fleet.nodes.get(name);
    // Kubernetes' scheduler knows a cordon and ill health by a label.
    Object.assign(node, { status: node.labels.has("@out-of-service") ? "out of service" : status, drain, workloads, percents, devices });
    fleet.changed.add(name);
  }
}

function present(_, caller) {
  if (!page) {
    nav.hidden = search.hidden = false;
    for (const link of nav.children) link.hidden = fleet.isKubernetes && NOT_IN_KUBERNETES.includes(link.hash);
    setKubernetes(fleet.isKubernetes);
    setOpenable((name) => !caller.tenant || fleet.nodes.has(name));
    const whose = caller.tenant ? `${caller.tenant}, ${caller.role}` : caller.role;
    who.replaceChildren(whose, h("button", { onclick: () => signIn() }, "Sign out"));
    navigate();
  } else if (!document.hidden) page.update();
}

function navigate() {
  const { kind, name, values } = here();
  if (kind === "search") search.elements.q.value = values.q ?? "";
  for (const link of nav.children) link.ariaCurrent = link.hash === `#/${kind}` ? "page" : null;
  const isMissing = fleet.isKubernetes && NOT_IN_KUBERNETES.includes(`#/${kind}`);
  page = ((!isMissing && PAGES.get(kind)) || fleetPage)(fleet, name);
  main.replaceChildren(...page.content);
  page.update();
}

// A link may carry a token after its #, which no server sees. It is taken out of the address at once.
function arrive() {
  const given = location.hash.match(/^#token=([!-~]+)$/)?.[1];
  if (given) {
    history.replaceState(null, "", "#/");
    fleet = page = undefined;
    start(given);
  }
  return given;
}

addEventListener("hashchange", () => arrive() || (page && navigate(), main.focus({ preventScroll: true })));
addEventListener("resize", () => page?.update());
document.addEventListener("visibilitychange", () => page?.update());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => fleet && (fleet.layout++, page?.update()));
search.onsubmit = (event) => {
  event.preventDefault();
  location.hash = href("search", "", { q: search.elements.q.value.trim() });
};
if (!arrive()) token.get() ? start(token.get()) : signIn();
