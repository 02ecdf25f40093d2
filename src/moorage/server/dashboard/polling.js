// For a page that asks the server itself: one question at a time, and no more than one in so many ms.
// A slow answer is asked for less often, so that an open page costs the server little.

import { h, show } from "./dom.js";

const PAUSES = 200; // times as long as the last answer took

export function polling(ms, ask, longest = ms) {
  let [isAsking, isOwed, next] = [false, false, 0];
  return async function poll(now = false) {
    if (isAsking) return void (isOwed ||= now);
    if (!now && performance.now() < next) return;
    const started = performance.now();
    [isAsking, isOwed] = [true, false];
    await ask().finally(() => (isAsking = false));
    next = started + Math.max(ms, Math.min(PAUSES * (performance.now() - started), longest));
    if (isOwed) await poll(true);
  };
}

// An element that shows what `draw` makes of each answer. A refusal is shown, and not asked for again.
export function live(ask, draw, ms = 2000) {
  const element = h("div", { className: "stack" }, h("p", { className: "dim" }, "Loading…"));
  let isRefused = false;
  const poll = polling(ms, async () => {
    let answer;
    try {
      answer = await ask();
    } catch (error) {
      isRefused = error.status < 500 && error.status !== 429;
      if (isRefused) show(element, h("p", { className: "bad" }, error.message));
      return;
    }
    isRefused = false;
    show(element, draw(answer));
  }, ms > 1000 ? 30000 : 3000); // a page about one thing asks each second, and is cheap to answer
  return { element, update: (now = false) => (now || !isRefused) && poll(now) };
}

// The page that is made of these, each an element or the result of `live`, in or out of a card.
export function pageOf(content, ...parts) {
  return { content, update: (now) => parts.forEach((part) => part.update(now)) };
}
