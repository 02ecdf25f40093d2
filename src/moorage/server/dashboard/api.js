// Calls to the server, and its feed. The token stays in this tab, and is sent only in a header.

import { queryOf } from "./address.js";

const SILENT_MS = 8000; // the feed sends a frame at least every five seconds

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (secret) => sessionStorage.setItem("token", secret),
  clear: () => sessionStorage.removeItem("token"),
};

async function send(method, path, body, signal) {
  const headers = { authorization: `Bearer ${token.get()}`, "content-type": "application/json" };
  const answer = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body), cache: "no-store" });
  if (answer.ok) return answer;
  const problem = await answer.json().catch(() => ({}));
  throw Object.assign(new Error(problem.detail ?? `the server answered ${answer.status}`), { status: answer.status });
}

export async function call(method, path, body) {
  return (await send(method, `v1/${path}`, body, AbortSignal.timeout(SILENT_MS))).json();
}

// A GET. An empty value is left out of its query.
export async function ask(path, values = {}, ms = SILENT_MS) {
  return (await send("GET", `${path}?${queryOf(values)}`, undefined, AbortSignal.timeout(ms))).json();
}

export const unlessMissing = (asked) => asked.catch((error) => (error.status === 404 ? null : Promise.reject(error)));

// Yields each frame. It throws once the feed ends, or falls silent.
export async function* frames(signal) {
  const silence = new AbortController();
  const watch = () => setTimeout(() => silence.abort(), SILENT_MS);
  let [timer, rest] = [watch(), ""];
  try {
    const answer = await send("GET", "dashboard/feed", undefined, AbortSignal.any([signal, silence.signal]));
    const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let part; !(part = await reader.read()).done; ) {
      clearTimeout(timer);
      timer = watch();
      const lines = part.value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) if (line) yield JSON.parse(line.slice("data: ".length));
    }
    throw new Error("the feed has ended");
  } finally {
    clearTimeout(timer);
    silence.abort();
  }
}
