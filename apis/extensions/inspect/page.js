// Running a request, and opening one that has run.
import { $, clear, note, showError, showEvent, showGenerations, showPreparation, write } from "./page.panes.js";
import { fetched, keepFresh, markOpen, refresh } from "./page.recent.js";

const STEPWISE_ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/responses"];
let running = null;

const show = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function readRequest() {
  const text = $("request").value.trim();
  if (!text.startsWith("{")) {
    note("Read as a user message, since it does not begin with {.");
    return JSON.stringify({ model: $("model").value, messages: [{ role: "user", content: text }] });
  }
  note("Read as a request body.");
  let body;
  try {
    body = JSON.parse(text);
  } catch (error) {
    throw new Error(`It begins with {, like a request body, but is not JSON: ${error.message}`);
  }
  if (body.n > 1) note(`n is ${body.n}, but only the first choice is run.`);
  if ([...$("model").options].some(({ value }) => value === body.model)) {
    if (body.model !== $("model").value) note(`The body names ${body.model}, so that model runs.`);
    $("model").value = body.model;
    return text;
  }
  if (body.model != null) note(`${show(body.model)} is not served here, so ${$("model").value} runs.`);
  // Added to the text, where the last key wins: JSON.stringify would round a long seed.
  const comma = Object.keys(body).length ? "," : "";
  return `${text.slice(0, -1)}${comma}"model":${JSON.stringify($("model").value)}}`;
}

const post = (path, body, headers) => fetched(path, { method: "POST", body, headers, signal: running.signal });

async function showOutput(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const blocks = (pending + read.value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks.filter((block) => block.startsWith("data: {"))) {
      const { raw, events, error, generations, reply } = JSON.parse(block.slice("data: ".length));
      if (error) throw new Error(error.message);
      write("raw", raw);
      events.forEach(showEvent);
      if (!generations) continue;
      showGenerations(generations, reply, { shownAlready: true });
      const { reason, usage } = events.at(-1);
      $("status").textContent = `Finished: ${reason}, ${usage.completion_tokens} tokens`;
    }
  }
}

async function runStepwise(body) {
  // Middleware may answer a request that the input chain alone refuses.
  await post("/explain", body).then(async (response) => showPreparation(await response.json()), () => {});
  await showOutput(await post("/inspect/generate", body));
}

async function runOnItsRoute(body) {
  const id = `replay_${Math.random().toString(36).slice(2)}`;
  const answer = await (await post($("route").value, body, { "x-request-id": id })).text();
  const found = (await refresh(open)).find(({ request_id }) => request_id === id);
  if (found) showGenerations((await details(found.key)).generations, []);
  write("content", answer);
  $("status").textContent = "Finished";
}

async function run() {
  if (running) return;
  running = new AbortController();
  clear({ follow: true });
  markOpen(null);
  [$("run").disabled, $("stop").disabled] = [true, false];
  $("status").textContent = "Running…";
  try {
    await ($("route").value ? runOnItsRoute : runStepwise)(readRequest());
  } catch (error) {
    $("status").textContent = running.signal.aborted ? "Stopped" : "Failed";
    if (!running.signal.aborted) showError(error.message);
  }
  [running, $("run").disabled, $("stop").disabled] = [null, false, true];
}

const details = async (key) => (await fetched(`/inspect/requests/${key}`)).json();

async function open(key) {
  if (running) return;
  try {
    const { body, route, model, generations, reply, error, request_id, outcome } = await details(key);
    clear({ follow: false });
    markOpen(key);
    $("request").value = body;
    if (model) $("model").value = model;
    $("route").length = 1;
    $("routing").hidden = STEPWISE_ROUTES.includes(route);
    if (!$("routing").hidden) $("route").append(new Option(route, route, true, true));
    showGenerations(generations, reply);
    $("status").textContent = `${request_id}: ${outcome}`;
    if (error) showError(error);
  } catch (error) {
    showError(error.message);
  }
}

$("run").onclick = run;
$("stop").onclick = () => running?.abort();
$("request").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  run();
});
for (const { id } of (await (await fetch("/v1/models")).json()).data) $("model").append(new Option(id, id));
keepFresh(open);
