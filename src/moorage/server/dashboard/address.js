// The address says all that a page shows, and all that was typed into it: #/KIND/NAME?KEY=VALUE.

import { field, h, text } from "./dom.js";
import { count, fullName } from "./words.js";

export const queryOf = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value)).toString();

export function href(kind, name, values = {}) {
  const query = queryOf(values);
  return `#/${kind}${name ? `/${encodeURIComponent(name)}` : ""}${query && "?"}${query}`;
}

export function here() {
  const [path, query = ""] = location.hash.split("?");
  const [, kind = "", name = ""] = path.split("/");
  return { kind, name: new URLSearchParams(`name=${name}`).get("name"), values: Object.fromEntries(new URLSearchParams(query)) };
}

export function hereWith(changes) {
  const { kind, name, values } = here();
  return href(kind, name, { ...values, ...changes });
}

export const link = (kind, name, tenant) => name && h("a", { href: href(kind, name, { tenant }) }, fullName(tenant, name));
export const teamLink = (tenant) => link("team", tenant);

// A tenant is told the names of shared nodes, and may not open them.
let mayOpen = () => true;
export const setOpenable = (test) => (mayOpen = test);
export const nodeLink = (name) => (mayOpen(name) ? link("node", name) : name);
export const listed = (items) => items.map((item, index) => [index > 0 && ", ", item]);

// An input, or with `choices` a select, whose value is kept in the address.
export function control(label, key, changed, { choices, ...properties } = {}) {
  const oninput = ({ target }) => {
    history.replaceState(null, "", hereWith({ [key]: target.value, page: "", before: "" }));
    changed(true);
  };
  const options = choices?.map(([value, words = value]) => h("option", { value }, words));
  const element = h(choices ? "select" : "input", { name: key, oninput, ...properties }, options);
  element.value = here().values[key] ?? (choices ? element.value : "");
  return field(label, element);
}

// Under a list. It needs `total` and `rows`, or else `more`.
export function pager({ total, rows, more }) {
  const page = Number(here().values.page) || 0;
  const hasMore = more ?? (page + 1) * rows < total;
  const to = (words, number) => h("a", { href: hereWith({ page: number }) }, words);
  const range = total > 0 && `${count(Math.min(page * rows + 1, total))} to ${count(Math.min((page + 1) * rows, total))} of ${count(total)}`;
  return (page > 0 || hasMore) && h("p", { className: "row" }, text("dim", range), page > 0 && to("Previous", page - 1), hasMore && to("Next", page + 1));
}
