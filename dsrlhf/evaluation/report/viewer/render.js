// Elements for a row and for a group. A user's or a model's text only ever becomes a text node.

const PREVIEW_CHARACTERS = 240;
const PREVIEW_CHARACTERS_BEFORE_MATCH = 30;
const MOST_MARKS = 100; // in one text
// As in errors.py. Shown raw, these would hide text or reorder it.
const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;

function printable(text) {
  return text.replace(CONTROL, (character) => {
    const code = character.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children) made.append(typeof child === "string" ? printable(child) : child);
  return made;
}

function formatNumber(value) {
  if (value === null || Number.isNaN(value)) return "none";
  return String(Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

function formatSigned(value) {
  return (value > 0 ? "+" : "") + formatNumber(value);
}

// The text in pieces, with the search's matches marked.
function marked(text, pattern) {
  if (!text) return [element("i", "label", "empty")];
  const pieces = [];
  let rest = text;
  for (let marks = 0; pattern && marks < MOST_MARKS; marks++) {
    const match = pattern.exec(rest);
    if (!match) break;
    pieces.push(rest.slice(0, match.index), element("mark", "", match[0]));
    rest = rest.slice(match.index + match[0].length);
  }
  return [...pieces, rest];
}

// The start of the text, or the part with the first match.
function preview(text, pattern) {
  const matchAt = pattern?.exec(text)?.index ?? 0;
  const withinPair = (at) => text.codePointAt(at - 1) > 0xffff; // cutting there would split a character
  let start = Math.max(matchAt - PREVIEW_CHARACTERS_BEFORE_MATCH, 0);
  if (withinPair(start)) start--;
  let end = start + PREVIEW_CHARACTERS;
  if (withinPair(end)) end++;
  const part = (start ? "\u2026" : "") + text.slice(start, end) + (end < text.length ? "\u2026" : "");
  return marked(part, pattern);
}

function figure(name, value, className = "") {
  return element("span", `figure ${className}`, element("span", "label", `${name} `), element("b", "", value));
}

function scoreAndAdvantage(reply) {
  const figures = [figure("score", formatNumber(reply.score), "score")];
  if (reply.advantage !== null) {
    const sign = reply.advantage > 0 ? "positive" : reply.advantage < 0 ? "negative" : "";
    figures.push(figure("advantage", formatSigned(reply.advantage), `advantage ${sign}`));
  }
  return figures;
}

function renderSummary(reply, pattern) {
  const place = [`step ${reply.step}`];
  if (reply.isAbandoned) place.push(`abandoned attempt ${reply.attempt}`);
  if (!Number.isNaN(reply.group)) place.push(`group ${reply.group}`);
  return element(
    "summary",
    "",
    element(
      "span",
      "place label",
      element("span", "position", place.join(" \u00b7 ")),
      element("bdi", "source", reply.source),
    ),
    element(
      "span",
      "previews",
      element("span", "preview label", ...preview(reply.prompt, pattern)),
      element("span", "preview", ...preview(reply.response, pattern)),
    ),
    element("span", "scores", ...scoreAndAdvantage(reply)),
  );
}

function renderReply(reply, isChosen, pattern) {
  const parts = Object.keys(reply)
    .filter((name) => (name.startsWith("reward/") || name === "independent") && reply[name] !== null)
    .map((name) => figure(name.replace(/^reward\//, ""), formatNumber(reply[name])));
  const notes = [];
  if (reply.finish_reason === "length") notes.push("cut off at the length limit");
  else if (reply.finish_reason && reply.finish_reason !== "stop") notes.push(`ended by ${reply.finish_reason}`);
  if (reply.kept === false) notes.push("not trained on");
  return element(
    "div",
    isChosen ? "reply chosen" : "reply",
    element("div", "", ...scoreAndAdvantage(reply)),
    element("div", "parts", ...parts),
    element("div", "notes", notes.join(", ")),
    element("div", "text", ...marked(reply.response, pattern)),
  );
}

// The best score comes first.
function renderGroup(replies, chosen, pattern) {
  const merit = (reply) => (Number.isNaN(reply.score) ? -Number.MAX_VALUE : reply.score);
  const sideBySide = element("div", "replies");
  for (const reply of [...replies].sort((one, other) => merit(other) - merit(one))) {
    sideBySide.append(renderReply(reply, reply.row === chosen.row, pattern));
  }
  return element("div", "group", element("div", "text prompt", ...marked(chosen.prompt, pattern)), sideBySide);
}
