// Everything from a request or a model goes in as text, never as markup.
export const $ = (id) => document.getElementById(id);
const REPLY_PANES = ["reasoning", "content", "calls", "other"];
const GENERATION_PANES = ["steps", "count", "prompt", "constrained", "constraint", "raw", "timings"];
const CONTEXT = 40; // characters that stay beside a fold
let following = false; // until the user scrolls

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export const note = (text) => $("notes").append(element("li", "", text));

const empty = (ids) => ids.forEach((id) => $(id).replaceChildren());

export function clear({ follow }) {
  following = follow;
  empty(["notes", "generation", "whose", ...GENERATION_PANES, ...REPLY_PANES]);
  $("picker").hidden = $("error").hidden = true;
}

export function showError(message) {
  [$("error").hidden, $("error").textContent] = [false, message];
}

function folded(text, first, last) {
  const letters = [...text];
  const [from, to] = [first ? 0 : CONTEXT, letters.length - (last ? 0 : CONTEXT)];
  if (to - from < 2 * CONTEXT) return [text];
  const fold = element("button", "fold", `… ${to - from} equal characters …`);
  fold.onclick = () => fold.replaceWith(letters.slice(from, to).join(""));
  return [letters.slice(0, from).join(""), fold, letters.slice(to).join("")];
}

function showDiff(runs) {
  const marked = runs.flatMap(([kind, text], place) =>
    kind === "equal"
      ? folded(text, place === 0, place === runs.length - 1)
      : element(kind === "added" ? "ins" : "del", "", text),
  );
  return element("pre", "diff", ...marked);
}

function showStep({ name, milliseconds, changes }) {
  const summary = `${milliseconds.toFixed(2)} ms, ${changes.length ? `changed ${changes.length}` : "no change"}`;
  const step = element("details", "", element("summary", "", `${name} `, element("small", "", summary)));
  for (const { path, diff } of changes) step.append(element("h3", "", path), showDiff(diff));
  step.open = changes.some(({ path }) => path.startsWith("messages"));
  $("steps").append(step);
}

export function showPreparation({ steps, tokens, constraint }) {
  empty(GENERATION_PANES);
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

export function write(pane, text) {
  if (!text) return;
  $(pane).append(text);
  if (!following) return;
  $(pane).scrollTop = $(pane).scrollHeight;
  if (pane !== "raw") $(pane).scrollIntoView({ block: "nearest" });
}

export function showEvent({ type, ...event }) {
  if (type === "Text") write("content", event.text);
  if (type === "Reasoning") write("reasoning", event.text);
  if (type === "ToolCallStart") write("calls", `${event.name} `);
  if (type === "ToolCallArguments") write("calls", event.text);
  if (type === "ToolCallEnd") write("calls", "\n");
  if (type === "Refusal") write("other", event.text);
  if (type === "Citation" || type === "Annotation") write("other", `${JSON.stringify(event)}\n`);
}

function showReply(events, whose) {
  empty(REPLY_PANES);
  events.forEach(showEvent);
  $("whose").textContent = whose;
}

function showTimings({ milliseconds, output_steps, usage, reason }) {
  const lines = [
    ...Object.entries(milliseconds).flatMap(([name, at]) => (at === null ? [] : `${name}: at ${at} ms`)),
    ...output_steps.map((step) => `${step.name}: ${step.milliseconds} ms`),
    `${usage.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached, ${usage.completion_tokens} generated`,
    ...(reason ? [`ended as ${reason}`] : []),
  ];
  $("timings").textContent = lines.join("\n");
}

// `reply` is what middleware made of the generations, and is empty without any.
export function showGenerations(generations, reply, { shownAlready = false } = {}) {
  const options = generations.map(({ model, reason }, place) => {
    return new Option(`${place + 1}: ${model}${reason ? `, ${reason}` : ""}`, place);
  });
  if (reply.length) options.unshift(new Option("The last, and what the client got", "all"));
  $("generation").replaceChildren(...options);
  $("picker").hidden = options.length < 2;
  $("generation").onchange = () => {
    const all = $("generation").value === "all";
    const generation = generations.at(all ? -1 : $("generation").value);
    empty(GENERATION_PANES);
    if (generation) {
      showPreparation(generation);
      write("raw", generation.raw);
      showTimings(generation);
    }
    showReply(all ? reply : (generation?.events ?? []), all ? "after middleware" : "after the output chain");
  };
  if (shownAlready && !reply.length) showTimings(generations[0]);
  else $("generation").onchange();
  if (following && $("content").textContent) $("content").scrollIntoView({ block: "nearest" });
}

// In the capturing phase, so that the key or click that starts a run comes first.
for (const input of ["wheel", "touchmove", "pointerdown", "keydown"]) {
  addEventListener(input, () => (following = false), { capture: true, passive: true });
}
