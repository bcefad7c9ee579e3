// Keeps the chat in the browser, apart for each path that a proxy serves it under.

const FORMAT = 1;
const NAME = `zoo ${new URL(".", location).pathname}`;

// `turns` are {question, content, reasoning, model, ending, speed}, and the model is given those
// from `first` on. `cleared` is the chat before this one, until this one begins.
export const newChat = () => ({ turns: [], first: 0, cleared: null });

export function load() {
  try {
    const stored = JSON.parse(localStorage.getItem(NAME));
    if (stored?.format === FORMAT) return stored;
  } catch {} // Storage is off, which `save` reports.
  return { chat: newChat(), fields: {} };
}

// Whether it could.
export function save(chat, fields) {
  try {
    localStorage.setItem(NAME, JSON.stringify({ format: FORMAT, chat, fields }));
    return true;
  } catch {
    return false;
  }
}

export function onSaveElsewhere(listener) {
  addEventListener("storage", (event) => event.key === NAME && listener());
}

// The key lasts only as long as the tab.
export function loadKey() {
  try {
    return sessionStorage.getItem(NAME) ?? "";
  } catch {
    return "";
  }
}

export function saveKey(key) {
  try {
    sessionStorage.setItem(NAME, key);
  } catch {}
}
