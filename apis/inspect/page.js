// Everything from a request or a model goes in as text, never as markup.
const $ = (id) => document.getElementById(id);
const OUTPUTS = ["steps", "count", "prompt", "constraint", "raw", "reasoning", "content", "calls"];
let running = null;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const show = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function readRequest() {
  const text = $("request").value.trim();
  const body = text.startsWith("{") ? JSON.parse(text) : { messages: [{ role: "user", content: text }] };
  return JSON.stringify({ ...body, model: $("model").value });
}

async function post(path, body, signal) {
  const response = await fetch(path, { method: "POST", body, signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function showStep({ name, milliseconds, changes }) {
  const note = `${milliseconds.toFixed(2)} ms, ${changes.length ? `changed ${changes.length}` : "no change"}`;
  const step = element("details", "", element("summary", "", `${name} `, element("small", "", note)));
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

function showEvent({ type, text, name, reason, usage }) {
  if (type === "Text") $("content").append(text);
  if (type === "Reasoning" && text) $("reasoning").append(text);
  if (type === "ToolCallStart") $("calls").append(`${name} `);
  if (type === "ToolCallArguments") $("calls").append(text);
  if (type === "ToolCallEnd") $("calls").append("\n");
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
      $("raw").append(raw);
      events.forEach(showEvent);
    }
  }
}

async function run() {
  if (running) return;
  running = new AbortController();
  OUTPUTS.forEach((id) => $(id).replaceChildren());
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
$("request").onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run();
for (const { id } of (await (await fetch("/v1/models")).json()).data) $("model").append(new Option(id, id));
