// The Markdown that models write, as elements. HTML stays text, and a picture is only a link to it.
import { make } from "./dom.js";

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(.*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])(?: +|$)/;
const DIVIDER = /^[ |:-]+$/;

// Spans are bounded, so that a mark which never closes costs little.
const SPANS = [
  [/\\([!-'*-/:-@\\^_`{|}~])/, ([mark]) => mark], // but for brackets, which set off formulas
  [/(?<!`)(`+)(?!`)([^]{1,2000}?)(?<!`)\1(?!`)/, ([, code]) => make("code", {}, code)],
  [/!?\[([^[\]\n]{0,500})\]\(((?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\)){1,2000})\)/, link],
  [/https?:\/\/[^\s<>()"]{0,2000}[^\s<>()".,;:!?'*_`]/, (_, __, address) => link(["", address])],
  [/\*\*\*(?=\S)(.{1,2000}?)(?<=\S)\*\*\*/, (...found) => make("em", {}, span("strong")(...found))],
  [/(?<![a-z\d*])\*\*(?=\S)(.{1,2000}?)(?<=\S)\*\*(?!\*)/, span("strong")],
  [/(?<![a-z\d*])\*(?=[^\s*])((?:\*\*[^*\n]+\*\*|[^*\n]){1,2000}?)(?<=\S)\*(?![a-z\d*])/, span("em")],
  [/(?<!\w)_(?=[^\s_])([^_\n]{1,2000})(?<=\S)_(?!\w)/, span("em")],
  [/~~(?=\S)(.{1,2000}?)(?<=\S)~~/, span("del")],
].map(([pattern, build]) => [new RegExp(pattern, "iy"), build]);

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at += 1;
      continue;
    }
    const read = (depth < MAX_DEPTH && readerOf(lines, at)) || paragraph;
    const [node, next] = read(lines, at, depth);
    nodes.push(node);
    at = next;
  }
  return nodes;
}

// A reader gives a block's element, and the number of the line after it.
function readerOf(lines, at) {
  const [line, next] = [lines[at], lines[at + 1] ?? ""];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [make("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  const isDivider = DIVIDER.test(next) && next.includes("|") && next.includes("-");
  return isDivider && line.includes("|") ? table : null;
}

function endOf(lines, from, belongs) {
  while (from < lines.length && belongs(lines[from], from)) from += 1;
  return from;
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, count) => line.slice(Math.min(indentOf(line), count));

function paragraph(lines, at) {
  const end = endOf(lines, at + 1, (line, number) => line.trim() && !readerOf(lines, number));
  return [make("p", {}, spans(lines.slice(at, end).join("\n"))), end];
}

function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const closing = new RegExp(`^ {0,${indent.length + 3}}${fence}${fence[0]}*\\s*$`);
  const end = endOf(lines, at + 1, (line) => !closing.test(line));
  const text = lines.slice(at + 1, end).map((line) => dedent(line, indent.length)).join("\n");
  const button = make("button", { type: "button", "data-action": "copy" }, "Copy");
  const caption = make("figcaption", { class: "quiet" }, make("span", {}, language), button);
  return [make("figure", {}, caption, make("pre", {}, make("code", {}, text))), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [make(`h${Math.min(marks.length + 1, 6)}`, {}, spans(text)), at + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [make("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const isNumbered = (item) => /\d/.test(item[2]);
  const [first, items] = [ITEM.exec(lines[at]), []];
  for (let item = first; item && isNumbered(item) === isNumbered(first); ) {
    const isInside = (line) => !line.trim() || indentOf(line) > item[1].length + 1;
    const end = endOf(lines, at + 1, isInside);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, item[0].length));
    items.push(make("li", {}, blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
    item = at < lines.length && !RULE.test(lines[at]) && ITEM.exec(lines[at]);
  }
  const start = parseInt(first[2]);
  return [isNumbered(first) ? make("ol", { start }, items) : make("ul", {}, items), at];
}

function table(lines, at) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return make("tr", {}, cells.map((cell) => make(tag, {}, spans(cell.trim()))));
  };
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const rows = [row(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => row(line, "td"))];
  return [make("div", { class: "table" }, make("table", {}, rows)), end];
}

function spans(text, depth = 0) {
  const [nodes, starts] = [[], /[\\`![*_~]|https?:/gi];
  let done = 0;
  for (let start; depth < MAX_DEPTH && (start = starts.exec(text)); ) {
    for (const [pattern, build] of SPANS) {
      pattern.lastIndex = start.index;
      const found = pattern.exec(text);
      if (!found) continue;
      nodes.push(text.slice(done, start.index), build(found.slice(1), depth + 1, found[0]));
      done = starts.lastIndex = start.index + found[0].length; // Inner spans reuse the pattern.
      break;
    }
  }
  return [...nodes, text.slice(done)];
}

function span(tag) {
  return ([text], depth) => make(tag, {}, spans(text, depth));
}

function link([label, href], depth) {
  const text = label ? spans(label, depth) : href;
  return make("a", { href, target: "_blank", rel: "noopener noreferrer" }, text);
}
