// Builds elements. A string only ever becomes a text node, so nothing of a user's can be markup.

export function h(tag, properties, ...children) {
  const element = document.createElement(tag);
  for (const [key, value] of Object.entries(properties ?? {})) {
    if (key.includes("-") || key === "role") element.setAttribute(key, value);
    else element[key] = value;
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return element;
}

// Replaces only what differs, so that focus and a selection survive each refresh.
export function show(parent, ...children) {
  morph(parent, h("div", null, children));
}

// Whether the reader has opened a `details` is not the page's to change.
function isAlike(there, wanted) {
  return there.nodeName === "DETAILS" ? wanted.nodeName === "DETAILS" : there.cloneNode().isEqualNode(wanted.cloneNode());
}

function morph(old, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, index) => {
    const there = old.childNodes[index];
    if (!there) old.append(child);
    else if (there.isEqualNode(child)) return;
    else if (child.firstChild && isAlike(there, child)) morph(there, child);
    else there.replaceWith(child);
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

export const text = (className, ...children) => h("span", { className }, children);
export const card = (title, ...children) => h("section", { className: "card" }, h("h2", null, title), children);
export const field = (name, control) => h("label", null, name, control);

export function form(onSubmit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit(Object.fromEntries(new FormData(event.target)));
  };
  return h("form", { className: "row", onsubmit }, children);
}

export function table(headings, rows, whenEmpty) {
  if (!rows.length) return h("p", { className: "dim" }, whenEmpty);
  return h(
    "table",
    null,
    h("thead", null, h("tr", null, headings.map((each) => h("th", { scope: "col" }, each)))),
    h("tbody", null, rows.map((row) => h("tr", null, row.map((cell, at) => h("td", { "data-heading": headings[at] }, cell))))),
  );
}

// Names and values, without those that are empty.
export function facts(values) {
  return h("dl", null, Object.entries(values).filter(([, value]) => value).map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
}

export function meter(part, whole, warns = true) {
  const share = whole > 0 ? Math.min(Math.max(part / whole, 0), 1) : 0;
  const fill = h("span");
  fill.style.width = `${(100 * share).toFixed(1)}%`;
  return h("span", { className: warns && share >= 0.9 ? "meter full" : "meter", "aria-hidden": "true" }, fill);
}
