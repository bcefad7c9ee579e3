// The chat page: its settings, and what each control does.
import { Problem, listModels, measure, streamChat } from "./api.js";
import { make } from "./dom.js";
import { scrollToEnd, showChat, showProgress } from "./log.js";
import * as storage from "./storage.js";

const KEPT_FIELDS = ["message", "system", "temperature", "limit"];
const RULES = {
  temperature: "Temperature must be a number from 0 to 2.",
  limit: "Most tokens must be a whole number of at least 1.",
};
const ROOM = 1024; // tokens that are kept free for an answer, up to a quarter of the context
const FRAME = 50; // milliseconds between two showings of an answer

const element = (id) => document.getElementById(id);
const input = element("message");
const isTouch = matchMedia("(pointer: coarse)").matches; // Such a keyboard has no Shift+Enter.
let chat = storage.newChat();
let modelName = "";
let writing = null; // the turn that is under way
let controller = null; // and what stops it

function restore() {
  const stored = storage.load();
  [chat, modelName] = [stored.chat, stored.fields.model ?? ""];
  for (const id of KEPT_FIELDS) element(id).value = stored.fields[id] ?? "";
  element("model").value = modelName;
  show();
}

function save() {
  const fields = Object.fromEntries(KEPT_FIELDS.map((id) => [id, element(id).value]));
  if (!storage.save(chat, { ...fields, model: modelName }) && !element("problem").textContent) {
    report(new Problem("This browser's storage is off or full, so a reload would lose the chat."));
  }
}

function show() {
  const hadFocus = ["send", "stop", "undo"].includes(document.activeElement.id);
  element("send").hidden = Boolean(writing);
  element("stop").hidden = element("busy").hidden = !writing;
  element("cleared").hidden = !chat.cleared || chat.turns.length > 0;
  showChat(chat, writing);
  if (hadFocus && !isTouch) input.focus(); // Its button is gone.
}

function report(problem) {
  element("problem").textContent = problem?.message ?? "";
  if (problem?.field) element("settings").open = true;
}

const caller = (signal) => ({ key: element("key").value.trim(), signal });

async function showModels(onError = report) {
  try {
    const models = await listModels(caller());
    const [base, names] = [models[0], models.map((each) => each.id)];
    const isGone = modelName && names.length > 1 && !names.includes(modelName);
    const note = isGone && `${modelName} is no longer served, so ${base.id} answers.`;
    if (!names.includes(modelName)) modelName = base.id;
    element("model").replaceChildren(...names.map((value) => make("option", { value }, value)));
    element("model").value = modelName;
    element("model").hidden = !(element("title").hidden = names.length > 1);
    document.title = element("title").textContent = base.id;
    const routes = base.routes.filter((path) => !/chat|responses/.test(path)).join(", ");
    const mute = !models.some((each) => each.chat) && `This model cannot chat. It serves ${routes}.`;
    report(mute || note ? new Problem(mute || note) : null);
  } catch (error) {
    onError(error);
  }
}

// An answer that never began is left out, and its question joins the next.
function messagesFrom(first) {
  const system = element("system").value;
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const { question, content } of chat.turns.slice(first)) {
    if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${question}`;
    else messages.push({ role: "user", content: question });
    if (content) messages.push({ role: "assistant", content });
  }
  return messages;
}

// Leaves out the older half of the chat until the rest fits, and gives the tokens left free.
async function makeRoom(signal) {
  const last = chat.turns.length - 1;
  for (let first = Math.min(chat.first, last); ; first = Math.ceil((first + last) / 2)) {
    const body = { model: modelName, messages: messagesFrom(first) };
    const { count, context } = await measure(caller(signal), body);
    const wanted = Math.min(element("limit").valueAsNumber || ROOM, ROOM, context / 4);
    if (count + (first < last ? wanted : 1) <= context) {
      chat.first = first;
      return context - count;
    }
    if (first === last) throw tooLong(count, context);
  }
}

function tooLong(count, context) {
  const what = element("system").value.trim() ? "With the System message, this" : "This message";
  const size = context ? `takes ${count} tokens, and the model reads ${context}` : "is far too long";
  return new Problem(`${what} ${size}. Shorten it, or send it in parts.`);
}

function describeSpeed(tokens, asked, first) {
  const rate = ((tokens - 1) * 1000) / Math.max(performance.now() - first, 1);
  const wait = `first token in ${((first - asked) / 1000).toFixed(2)} s`;
  return `${tokens} ${tokens === 1 ? "token" : "tokens"} · ${rate.toFixed(1)} tokens/s · ${wait}`;
}

async function write(turn, signal) {
  const field = Object.keys(RULES).find((id) => !element(id).checkValidity());
  if (field) throw new Problem(`${RULES[field]} Mend it under Settings.`, { field });
  const [asked, room] = [performance.now(), await makeRoom(signal)];
  show();
  const body = {
    model: modelName,
    messages: messagesFrom(chat.first),
    temperature: element("temperature").valueAsNumber, // An empty field is NaN, and so null.
    max_tokens: Math.min(element("limit").valueAsNumber, room),
  };
  let [first, timer, ending] = [null, null, ""];
  try {
    for await (const { choices: [choice], usage } of streamChat(caller(signal), body)) {
      first ??= performance.now();
      turn.content += choice?.delta.content ?? "";
      turn.reasoning += choice?.delta.reasoning_content ?? "";
      if (choice?.finish_reason === "length") ending = "limit";
      if (usage) turn.speed = describeSpeed(usage.completion_tokens, asked, first);
      if (ending && usage?.completion_tokens >= room) ending = "context";
      timer ??= setTimeout(() => {
        timer = null;
        if (writing === turn) showProgress(turn);
      }, FRAME);
    }
  } finally {
    clearTimeout(timer);
  }
  turn.ending = ending;
}

// Until it is whole, a turn counts as stopped: the page may be closed at any moment.
async function ask(question, replaced) {
  const [own, model] = [chat, element("model").hidden ? "" : modelName];
  const turn = { question, content: "", reasoning: "", model, ending: "stopped", speed: "" };
  const { signal } = (controller = new AbortController());
  own.turns.push((writing = turn));
  report(null);
  show();
  scrollToEnd();
  save();
  try {
    await write(turn, signal);
  } catch (error) {
    if (!signal.aborted) await fail(own, turn, replaced, error);
  }
  if (own.turns.length) own.cleared = null;
  if (writing === turn) writing = null;
  show();
  save();
}

async function fail(own, turn, replaced, error) {
  if (error.code === "model_not_found") await showModels();
  else report(error);
  turn.ending = "failed";
  if (turn.content || turn.reasoning) return;
  own.turns.pop(); // Nothing came, so all is put back as it was.
  own.first = Math.min(own.first, own.turns.length);
  if (replaced) own.turns.push(replaced);
  else input.value = [turn.question, input.value].filter(Boolean).join("\n\n");
}

function send(event) {
  event.preventDefault();
  const question = input.value;
  if (writing || !question.trim()) return;
  input.value = "";
  ask(question);
}

function replaceChat(next) {
  controller?.abort();
  [chat, writing] = [next, null];
  report(null);
  show();
  scrollToEnd();
  save();
}

const on = (id, type, listener) => element(id).addEventListener(type, listener);
on("form", "submit", send);
on("message", "keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !isTouch) send(event);
});
on("stop", "click", () => controller.abort());
on("reset", "click", () => {
  if (!isTouch) input.focus();
  if (chat.turns.length) replaceChat({ ...storage.newChat(), cleared: { ...chat, cleared: null } });
});
on("undo", "click", () => replaceChat(chat.cleared));
on("log", "click", ({ target }) => {
  if (target.dataset.action !== "again" || writing) return;
  const replaced = chat.turns.pop();
  ask(replaced.question, replaced);
});
on("model", "change", () => {
  modelName = element("model").value;
  save();
});
on("key", "input", () => {
  storage.saveKey(element("key").value);
  showModels(() => {}); // A key that is half typed is not wrong yet.
});
on("key", "change", () => showModels());
for (const id of KEPT_FIELDS) on(id, "input", save);
// Firefox ends a page's requests before it hides the page, and phones may only hide it.
for (const type of ["beforeunload", "pagehide"]) {
  addEventListener(type, () => {
    if (!writing) return;
    controller.abort();
    save();
  });
}
storage.onSaveElsewhere(() => writing || restore());

input.placeholder = isTouch ? "Message" : "Enter sends. Shift+Enter starts a new line.";
element("key").value = storage.loadKey();
restore();
scrollToEnd();
showModels();
