// Talks to the server, and says what goes wrong in the page's own words.

export class Problem extends Error {
  // `field` is the id of the setting to mend, and `code` is the server's.
  constructor(message, { field, code } = {}) {
    super(message);
    Object.assign(this, { field, code });
  }
}

const RESTART = "Check that zoo serve is running, then";
const FIELDS = { temperature: ["temperature", "Temperature"], max_tokens: ["limit", "Most tokens"] };

async function call(path, { key, signal }, body) {
  const wrongKey = new Problem("The API key is wrong. Correct it under Settings.", { field: "key" });
  if (/[^!-~]/.test(key)) throw wrongKey;
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...options, headers, signal }).catch((error) => {
    throw signal?.aborted ? error : unreachable();
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (!error?.message) throw unreachable(` (a proxy gave the status ${response.status})`);
  if (response.status !== 401) throw inOwnWords(error);
  const noKey = "This server needs its API key. Enter it under Settings.";
  throw key ? wrongKey : new Problem(noKey, { field: "key" });
}

function unreachable(detail = "") {
  return new Problem(`Cannot reach the server at ${location.host}${detail}. ${RESTART} send again.`);
}

function inOwnWords({ message, param, code }) {
  if (code === "queue_full") return new Problem("The server is busy. Send again in a moment.");
  if (code === "shutting_down") return new Problem(`The server was stopped. ${RESTART} try again.`);
  const [field, label] = FIELDS[param] ?? [];
  const text = message.replace(/^messages: /, "").replace(field ? param : /^/, label ?? "");
  return new Problem(text[0].toUpperCase() + text.slice(1), { field, code });
}

export async function listModels(caller) {
  return (await (await call("v1/models", caller)).json()).data;
}

// How many tokens a chat's prompt has, and how many the model takes.
export async function measure(caller, body) {
  try {
    const { count, max_model_len: context } = await (await call("tokenize", caller, body)).json();
    return { count, context };
  } catch (error) {
    if (!["context_length_exceeded", "request_too_large"].includes(error.code)) throw error;
    return { count: Infinity, context: 0 };
  }
}

export async function* streamChat(caller, body) {
  const streaming = { stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", caller, { ...body, ...streaming });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const lost = new Problem(`The connection to the server was lost. ${RESTART} try again.`);
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch((error) => {
      throw caller.signal.aborted ? error : lost;
    });
    if (done) throw lost;
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw inOwnWords(chunk.error);
      yield chunk;
    }
  }
}
