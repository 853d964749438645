// The list of recent requests.
import { $, element } from "./page.panes.js";

const REFRESH_MS = 2000;
const rows = new Map(); // by key. They stay as the list changes, so that the focus does.

export async function fetched(path, options) {
  const response = await fetch(path, options);
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

export function markOpen(key) {
  for (const [each, row] of rows) row.ariaCurrent = each === key ? "true" : null;
}

export async function refresh(open) {
  const { kept, data } = await (await fetched("/inspect/requests")).json();
  const hint = data.length ? "Choose one to see its steps, edit it and run it again." : "None yet.";
  $("kept").textContent = kept ? hint : "Set server.inspect_requests to keep your clients' latest requests here.";
  const listed = new Set(data.map(({ key }) => key));
  for (const [key, row] of rows) if (!listed.has(key) && rows.delete(key)) row.remove();
  let above = null;
  for (const summary of data) {
    if (!rows.has(summary.key)) {
      const row = element("button", "");
      row.onclick = () => open(summary.key);
      rows.set(summary.key, row);
      above ? above.after(row) : $("recent").prepend(row);
    }
    above = rows.get(summary.key);
    const texts = cells(summary);
    if (above.textContent !== texts.join("")) above.replaceChildren(...texts.map((x) => element("span", "", x)));
  }
  return data;
}

const cells = ({ started, route, model, status, outcome, prompt_tokens, completion_tokens, seconds }) => [
  new Date(started * 1000).toLocaleTimeString(),
  route,
  model,
  `${status || ""} ${outcome}`,
  `${prompt_tokens} in, ${completion_tokens} out`,
  `${seconds.toFixed(2)} s`,
];

export async function keepFresh(open) {
  if (!document.hidden) await refresh(open).catch((error) => ($("kept").textContent = error.message));
  setTimeout(keepFresh, REFRESH_MS, open);
}
