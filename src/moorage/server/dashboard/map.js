// The fleet on one canvas: a cell for each node, with a bar for each GPU. Only changed cells are painted.

import { href } from "./address.js";
import { h } from "./dom.js";
import { byName, count } from "./words.js";

export const LEGEND = [
  ["empty", "load0"], ["<25%", "load1"], ["<50%", "load2"], ["<75%", "load3"], ["<90%", "load4"], ["90% up", "load5"],
  ["held", "held"], ["not ready", "bad"],
];
const COLOURS = [...LEGEND.map(([, colour]) => colour), "device", "device-free", "text", "dim", "card", "accent"];
const STEPS = [0, 24, 49, 74, 89, Infinity];
const MOST_GROUPS = 200;
const CELLS_AT_ONCE = 400;
const MANY = 2000; // nodes, whose map is laid out once the rest of the page has been
const TITLE = 22;

// The more nodes there are, the smaller a cell: [up to so many, width, height, gap].
const SIZES = [[400, 104, 50, 6], [1200, 36, 24, 3], [8000, 18, 13, 2], [40000, 7, 7, 1], [Infinity, 3, 3, 1]];

// The resource that it is coloured by, which is its tightest unless one is chosen, and how full that is.
function loadOf({ percents }, chosen) {
  let most = [chosen, percents[chosen] ?? 0];
  for (const name in chosen ? {} : percents) if (percents[name] > most[1]) most = [name, percents[name]];
  return most;
}

export class FleetMap {
  #fleet; #key; #colours; #size; #cursor; #context; #nextSlice; #chosen;
  #cells = new Map();

  constructor(fleet) {
    this.#fleet = fleet;
    this.readout = h("p", { className: "readout dim", "aria-live": "polite" });
    this.canvas = h("canvas", {
      tabIndex: 0,
      role: "application",
      "aria-label": "Map of the fleet. The arrow keys choose a node, and Enter opens it.",
      onmousemove: (event) => this.#point(this.#under(event)),
      onclick: (event) => this.#open(this.#under(event)),
      onfocus: () => this.#point(this.#cursor ?? this.#cells.values().next().value),
      onkeydown: (event) => this.#press(event),
    });
    this.#context = this.canvas.getContext("2d");
  }

  draw(chosen) {
    const isFirst = !this.#chosen;
    this.#chosen = chosen;
    if (isFirst && this.#fleet.nodes.size > MANY) return void setTimeout(() => this.draw(this.#chosen), 50);
    const key = JSON.stringify([chosen, this.#fleet.layout, this.canvas.clientWidth, devicePixelRatio]);
    if (key !== this.#key) this.#layOut();
    this.#key = key;
    this.#paintChanged();
    this.#describe();
  }

  // A slice in each animation frame, so that the page answers meanwhile.
  #paintChanged() {
    const { changed } = this.#fleet;
    let left = CELLS_AT_ONCE;
    cancelAnimationFrame(this.#nextSlice);
    for (const name of this.canvas.isConnected ? changed : []) {
      if (left <= 0) return void (this.#nextSlice = requestAnimationFrame(() => this.#paintChanged()));
      changed.delete(name);
      left -= this.#paint(this.#cells.get(name));
    }
  }

  // The order is that of the moment of choosing, so that no cell moves from under the pointer.
  #groups() {
    const { group, colour, sort, find } = this.#chosen;
    const has = (node) => node.name.toLowerCase().includes(find) || [...node.labels].some(([key, value]) => `${key}=${value}`.toLowerCase() === find);
    const found = [...this.#fleet.nodes.values()].filter(has).map((node) => [sort ? -loadOf(node, colour)[1] : 0, node]);
    found.sort((a, b) => a[0] - b[0] || (a[1].order < b[1].order ? -1 : 1));
    const groups = new Map();
    for (const [, node] of found) {
      let title = group !== "-" ? (node.labels.get(group) ?? `no ${group}`) : "all";
      if (!groups.has(title) && groups.size >= MOST_GROUPS) title = "the rest";
      if (!groups.has(title)) groups.set(title, []);
      groups.get(title).push(node);
    }
    return [...groups].sort(([a], [b]) => byName(a, b));
  }

  // Groups are blocks of one width, as many across as there is room for. A far larger one takes a whole row.
  #layOut() {
    const groups = this.#groups();
    const total = groups.reduce((sum, [, nodes]) => sum + nodes.length, 0);
    let [, width, height, gap] = SIZES.find(([most]) => total <= most);
    const [room, gutter, titles] = [this.canvas.clientWidth, 18, []];
    const narrowest = Math.max(3 * (width + gap) + gutter, 170);
    const slots = Math.max(Math.min(Math.floor((room + gutter) / narrowest), groups.length), 1);
    const slot = (room + gutter) / slots;
    const fitting = (span) => Math.max(Math.floor((span - gutter + gap) / (width + gap)), 1);
    if (width > 60) width = Math.floor((slot - gutter + gap) / fitting(slot)) - gap; // named cells fill their block
    this.#size = { width, height };
    let [top, bottom, taken] = [0, 0, 0];
    this.#cells.clear();
    groups.forEach(([title, nodes]) => {
      const wanted = nodes.length > 16 * fitting(slot) && nodes.length > (1.5 * total) / groups.length ? slots : 1;
      if (taken + wanted > slots) [top, taken] = [bottom, 0];
      const [left, span] = [Math.round(taken * slot), wanted * slot];
      const perRow = fitting(span);
      taken += wanted;
      titles.push([title, count(nodes.length), left, top + 13, span]);
      nodes.forEach(({ name }, at) => {
        const [x, y] = [left + (at % perRow) * (width + gap), top + TITLE + Math.floor(at / perRow) * (height + gap)];
        this.#cells.set(name, { name, x, y });
        bottom = Math.max(bottom, y + height + 10);
      });
    });

    const [style, context] = [getComputedStyle(this.canvas), this.#context];
    this.#colours = Object.fromEntries(COLOURS.map((name) => [name, style.getPropertyValue(`--${name}`)]));
    Object.assign(this.canvas, { width: room * devicePixelRatio, height: bottom * devicePixelRatio });
    this.canvas.style.height = `${bottom}px`;
    context.scale(devicePixelRatio, devicePixelRatio);
    for (const [title, size, x, y, span] of titles) {
      const used = this.#write(title, x, y, span - gutter - 44, "text", "600 13px");
      this.#write(size, x + used + 8, y, 44, "dim", "12px");
    }
    this.#cursor = this.#cells.get(this.#cursor?.name);
    for (const name of this.#cells.keys()) this.#fleet.changed.add(name);
  }

  #write(words, x, y, room, colour, font) {
    const context = this.#context;
    Object.assign(context, { font: `${font} system-ui, sans-serif`, fillStyle: this.#colours[colour] });
    const whole = words; // names tend to differ at their ends, so the middle goes
    for (let kept = Math.min(whole.length, 80) >> 1; kept && context.measureText(words).width > room; kept--) {
      words = `${whole.slice(0, kept)}…${whole.slice(-kept)}`;
    }
    context.fillText(words, x, y);
    return context.measureText(words).width;
  }

  #fill(colour, x, y, width, height) {
    this.#context.fillStyle = this.#colours[colour];
    this.#context.fillRect(x, y, width, height);
  }

  // Returns whether its look has changed.
  #paint(cell) {
    const node = this.#fleet.nodes.get(cell?.name);
    if (!node) return false;
    const [{ x, y }, { width, height }] = [cell, this.#size];
    const [[resource, percent], isLarge] = [loadOf(node, this.#chosen.colour), width > 60];
    const edge = cell === this.#cursor ? "text" : node.status !== "ready" ? "bad" : node.drain && "held";
    const inset = edge ? Math.min(isLarge ? 3 : 2, width / 2) : 0;
    const load = STEPS.findIndex((most) => Math.max(percent, !this.#chosen.colour && node.workloads && 1) <= most);
    const note = !isLarge ? "" : node.status !== "ready" ? node.status : node.drain || (percent ? `${resource} ${percent}%` : "");
    const look = `${edge} ${load} ${note} ${width > 10 && node.devices}`;
    if (look === cell.look) return false;
    cell.look = look;
    if (edge) this.#fill(edge, x, y, width, height);
    this.#fill(`load${load}`, x + inset, y + inset, width - 2 * inset, height - 2 * inset);
    if (isLarge) {
      this.#write(node.name, x + 7, y + 16, width - 12, "text", "600 12px");
      this.#write(note, x + 7, y + 30, width - 12, "text", "11px");
    }
    if (width > 10 && node.devices.length) this.#paintDevices(cell, node.devices, isLarge ? 7 : width > 20 ? 2 : 1);
    return true;
  }

  #paintDevices({ x, y }, devices, margin) {
    const { width, height } = this.#size;
    const pitch = (width - 2 * margin + (width > 20)) / Math.max(devices.length, 8);
    const [thick, tall] = [pitch >= 3 ? Math.floor(pitch) - 1 : pitch, width > 60 ? 10 : Math.floor(height / 2) - 1];
    const base = y + height - Math.min(margin, 5);
    const isJoined = thick === pitch; // with no gaps between the bars, one stroke does for what is free
    if (isJoined) this.#fill("device-free", x + margin, base - tall, Math.floor(devices.length * pitch), tall);
    devices.forEach((free, index) => {
      const [left, booked] = [x + margin + Math.floor(index * pitch), Math.ceil(tall * Math.min(1 - free / 1000, 1))];
      if (booked < tall && !isJoined) this.#fill("device-free", left, base - tall, thick, tall - booked);
      if (booked) this.#fill("device", left, base - booked, thick, booked);
    });
  }

  #describe() {
    const node = this.#fleet.nodes.get(this.#cursor?.name);
    let words = this.#cells.size ? "Point at a node, or use the arrow keys. Each small bar is one GPU." : "No node to show.";
    if (node) {
      const loads = Object.entries(node.percents).map(([name, percent]) => `${name} ${percent}%`);
      words = `${node.name}: ${[node.status, node.drain, `workloads ${node.workloads}`, ...loads].filter(Boolean).join(", ")}`;
    }
    if (this.readout.textContent !== words) this.readout.textContent = words;
  }

  #under({ offsetX, offsetY }) {
    const { width, height } = this.#size;
    const isUnder = ({ x, y }) => offsetX >= x && offsetX <= x + width && offsetY >= y && offsetY <= y + height;
    return [...this.#cells.values()].find(isUnder);
  }

  #point(cell) {
    const before = this.#cursor;
    this.#cursor = cell;
    this.canvas.style.cursor = cell ? "pointer" : "";
    this.#paint(before);
    this.#paint(cell);
    this.#describe();
  }

  #open(cell) {
    if (cell) location.hash = href("node", cell.name);
  }

  #press(event) {
    const cells = [...this.#cells.values()];
    const here = this.#cursor ?? cells[0];
    const inColumn = (sign) => {
      const distance = ({ x, y }) => 4 * Math.abs(x - here.x) + Math.abs(y - here.y);
      return cells.filter(({ y }) => sign * (y - here.y) > 0).sort((a, b) => distance(a) - distance(b))[0];
    };
    const moves = {
      ArrowRight: () => cells[cells.indexOf(here) + 1],
      ArrowLeft: () => cells[cells.indexOf(here) - 1],
      ArrowDown: () => inColumn(1),
      ArrowUp: () => inColumn(-1),
      Home: () => cells[0],
      End: () => cells.at(-1),
    };
    if (event.key === "Enter") this.#open(here);
    if (!here || !moves[event.key]) return;
    event.preventDefault();
    this.#point(moves[event.key]() ?? here);
    const onScreen = this.canvas.getBoundingClientRect().top + this.#cursor.y;
    if (onScreen < 0 || onScreen > innerHeight - 90) scrollBy(0, onScreen - innerHeight / 2);
  }
}
