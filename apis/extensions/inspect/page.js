// Everything from a request or a model goes in as text, never as markup.
const $ = (id) => document.getElementById(id);
const OUTPUT_PANES = ["raw", "reasoning", "content", "calls"];
const RESULTS = ["notes", "steps", "count", "prompt", "constrained", "constraint", ...OUTPUT_PANES];
let running = null;
let following = false; // until the user scrolls

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const show = (value) => (typeof value === "string" ? value : JSON.stringify(value));

const note = (text) => $("notes").append(element("li", "", text));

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

async function post(path, body, signal) {
  const response = await fetch(path, { method: "POST", body, signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function showStep({ name, milliseconds, changes }) {
  const summary = `${milliseconds.toFixed(2)} ms, ${changes.length ? `changed ${changes.length}` : "no change"}`;
  const step = element("details", "", element("summary", "", `${name} `, element("small", "", summary)));
  for (const { path, before, after } of changes) {
    step.append(element("h3", "", path));
    if (before !== null) step.append(element("pre", "before", show(before)));
    if (after !== null) step.append(element("pre", "after", show(after)));
  }
  step.open = changes.some(({ path }) => path.startsWith("messages"));
  $("steps").append(step);
}

function showExplanation({ steps, tokens, constraint }) {
  steps.forEach(showStep);
  $("count").textContent = `${tokens.length} tokens`;
  for (const { id, text, control } of tokens) {
    const token = element("span", control ? "token control" : "token", text);
    token.title = id;
    $("prompt").append(token);
  }
  $("constrained").textContent = constraint ? "a grammar" : "none";
  $("constraint").textContent = constraint ? JSON.stringify(constraint, null, 1) : "";
}

function write(pane, text) {
  if (!text) return;
  $(pane).append(text);
  if (!following) return;
  $(pane).scrollTop = $(pane).scrollHeight;
  if (pane !== "raw") $(pane).scrollIntoView({ block: "nearest" });
}

function showEvent({ type, text, name, reason, usage }) {
  if (type === "Text") write("content", text);
  if (type === "Reasoning") write("reasoning", text);
  if (type === "ToolCallStart") write("calls", `${name} `);
  if (type === "ToolCallArguments") write("calls", text);
  if (type === "ToolCallEnd") write("calls", "\n");
  if (type === "Finished") $("status").textContent = `Finished: ${reason}, ${usage.completion_tokens} tokens`;
}

async function showOutput(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const blocks = (pending + read.value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks.filter((block) => block.startsWith("data: {"))) {
      const { raw, events, error } = JSON.parse(block.slice("data: ".length));
      if (error) throw new Error(error.message);
      write("raw", raw);
      events.forEach(showEvent);
    }
  }
}

async function run() {
  if (running) return;
  running = new AbortController();
  following = true;
  RESULTS.forEach((id) => $(id).replaceChildren());
  [$("error").hidden, $("run").disabled, $("stop").disabled] = [true, true, false];
  $("status").textContent = "Running…";
  try {
    const body = readRequest();
    showExplanation(await (await post("/explain", body, running.signal)).json());
    await showOutput(await post("/inspect/generate", body, running.signal));
  } catch (error) {
    $("status").textContent = running.signal.aborted ? "Stopped" : "Failed";
    [$("error").hidden, $("error").textContent] = [running.signal.aborted, error.message];
  }
  [running, $("run").disabled, $("stop").disabled] = [null, false, true];
}

$("run").onclick = run;
$("stop").onclick = () => running?.abort();
$("request").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  run();
});
// In the capturing phase, so that the key or click that starts a run comes first.
for (const input of ["wheel", "touchmove", "pointerdown", "keydown"]) {
  addEventListener(input, () => (following = false), { capture: true, passive: true });
}
for (const { id } of (await (await fetch("/v1/models")).json()).data) $("model").append(new Option(id, id));
