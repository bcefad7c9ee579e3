// The chat page. Text reaches the document only as text nodes, never as markup.
"use strict";

const element = (id) => document.getElementById(id);
let messages = [];
let request = null; // the AbortController of the reply that is under way

async function call(path, options = {}) {
  const key = element("key").value.trim();
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.status === 401) {
    element("settings").open = true;
    throw new Error("This server needs its API key. Enter it under Settings.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The server closed the connection.");
}

function addTurn(role, content) {
  const [turn, text, speed] = ["article", "div", "div"].map((tag) => document.createElement(tag));
  [turn.className, text.className, speed.className] = [role, "text", "speed"];
  text.textContent = content;
  turn.append(text, speed);
  element("log").append(turn);
  turn.scrollIntoView(false);
  return { turn, text, speed };
}

function describeSpeed(tokens, asked, first) {
  const rate = ((tokens - 1) * 1000) / Math.max(performance.now() - first, 1);
  const wait = `first token in ${((first - asked) / 1000).toFixed(2)} s`;
  return `${tokens} tokens · ${rate.toFixed(1)} tokens/s · ${wait}`;
}

async function streamReply(conversation, reply, signal) {
  const [system, log, asked] = [element("system").value, element("log"), performance.now()];
  const body = JSON.stringify({
    messages: system ? [{ role: "system", content: system }, ...conversation] : conversation,
    temperature: element("temperature").valueAsNumber, // An empty field is NaN, and so null.
    max_tokens: element("limit").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await call("chat/completions", { method: "POST", body, signal });
  let [first, tokens, note] = [null, 0, ""];
  for await (const { choices: [choice], usage } of readChunks(response)) {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    first ??= performance.now();
    if (choice?.delta.content) {
      reply.text.append(choice.delta.content);
      tokens += 1; // A piece is nearly always one token, and the last chunk has the true count.
    }
    if (choice?.finish_reason === "length") note = " · stopped at the limit";
    if (usage) tokens = usage.completion_tokens;
    if (tokens) reply.speed.textContent = describeSpeed(tokens, asked, first) + note;
    if (follows) log.scrollTop = log.scrollHeight;
  }
}

function setRequest(controller) {
  request = controller;
  element("send").hidden = controller !== null;
  element("stop").hidden = controller === null;
}

async function send(event) {
  event.preventDefault();
  const [input, history] = [element("message"), messages];
  const question = { role: "user", content: input.value };
  if (request || !question.content.trim()) return;
  input.value = element("problem").textContent = "";
  const [asked, reply] = [addTurn("user", question.content), addTurn("assistant", "")];
  setRequest(new AbortController());
  try {
    await streamReply([...history, question], reply, request.signal);
  } catch (error) {
    if (error.name !== "AbortError") element("problem").textContent = error.message;
  }
  setRequest(null);
  if (reply.speed.textContent) {
    history.push(question, { role: "assistant", content: reply.text.textContent });
  } else { // Nothing came, so the message goes back to be sent again.
    asked.turn.remove();
    reply.turn.remove();
    input.value ||= question.content;
  }
  input.focus();
}

async function showModel() {
  try {
    const [model] = (await (await call("models")).json()).data;
    document.title = element("model").textContent = model.id;
    element("problem").textContent = model.chat
      ? ""
      : "This model has no chat template. It continues text, at /v1/completions.";
  } catch (error) {
    element("problem").textContent = error.message;
  }
}

element("form").addEventListener("submit", send);
element("key").addEventListener("change", showModel);
element("stop").addEventListener("click", () => request?.abort());
element("reset").addEventListener("click", () => {
  request?.abort();
  messages = [];
  element("log").replaceChildren();
  element("problem").textContent = "";
});
element("message").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
showModel();
