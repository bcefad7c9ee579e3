// Shows the conversation.
import { make, patch } from "./dom.js";
import { markdown } from "./markdown.js";

const ENDINGS = {
  stopped: "Stopped",
  failed: "Cut off",
  limit: "Stopped at the limit of Most tokens",
  context: "Stopped because the context is full. Write on, and the oldest messages make room",
};
const BOUNDARY = "The context was full, so the model no longer sees the messages above.";

const log = document.getElementById("log");

// `writing` is the turn that is under way, if any.
export function showChat({ turns, first }, writing) {
  keepingToEnd(() => {
    const nodes = turns.flatMap((turn, number) => {
      const age = number < first ? " forgotten" : "";
      const question = make("div", { class: "text", dir: "auto" }, turn.question);
      return [
        number === first && first > 0 && make("p", { class: "boundary quiet" }, BOUNDARY),
        make("article", { class: `user${age}` }, question),
        answer(turn, turn === writing, number === turns.length - 1, age),
      ];
    });
    patch(log, make("div", {}, nodes));
    log.setAttribute("aria-busy", Boolean(writing));
  });
}

export function showProgress(turn) {
  keepingToEnd(() => patch(log.lastChild, answer(turn, true, true, "")));
}

export function scrollToEnd() {
  log.scrollTop = log.scrollHeight;
}

function keepingToEnd(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (isAtEnd) scrollToEnd();
}

function answer(turn, isWriting, isLast, age) {
  const summary = make("summary", {}, isWriting && !turn.content ? "Reasoning…" : "Reasoning");
  const thought = make("div", { dir: "auto" }, turn.reasoning);
  const notes = [!isWriting && ENDINGS[turn.ending], turn.model, turn.speed].filter(Boolean);
  const isBroken = isLast && !isWriting && ["stopped", "failed"].includes(turn.ending);
  const again = isBroken && make("button", { type: "button", "data-action": "again" }, "Try again");
  return make(
    "article",
    { class: `assistant${isWriting ? " writing" : ""}${age}` },
    turn.reasoning && make("details", { class: "reasoning quiet" }, summary, thought),
    make("div", { class: "text", dir: "auto" }, markdown(turn.content)),
    make("div", { class: "speed quiet" }, notes.join(" · "), again),
  );
}

async function copy(button) {
  const code = button.closest("figure").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch { // A page has no clipboard over plain HTTP from another machine.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

log.addEventListener("click", ({ target }) => target.dataset.action === "copy" && copy(target));
