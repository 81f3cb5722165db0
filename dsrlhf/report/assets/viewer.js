"use strict";
// Reads the blocks that viewer.py stored, from the page or from the folder beside it.

const CACHED_BLOCKS = 32; // more than a page of results can need
const cachedBlocks = new Map(); // promises by name, the latest used last

// Of a style sheet beside the page, whose one rule has text as its `content`. viewer.py says why. null if it is missing.
function contentOf(url, className) {
  const link = Object.assign(document.createElement("link"), { rel: "stylesheet", href: `./${url}`, className });
  return new Promise((resolve) => {
    link.onload = link.onerror = () => {
      const content = getComputedStyle(link).content;
      link.remove();
      resolve(content.startsWith('"') ? content.slice(1, -1) : null);
    };
    document.head.append(link);
  });
}

async function base64FromFolder(name) {
  const folder = document.body.dataset.blockFolder; // as in a URL
  const base64 = await contentOf(`${folder}/${name}.css`, `block-${name}`);
  if (base64 !== null) return base64;
  const problem = `The folder ${decodeURIComponent(folder)}, which has the responses, is missing or incomplete.`;
  throw new Error(`${problem} Keep it beside this page, or run dsrlhf report again.`);
}

function bytesOf(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64); // much faster, but only in browsers from 2025
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}

async function readBlock(name) {
  const inline = document.getElementById(`block-${name}`);
  const base64 = inline ? inline.textContent : await base64FromFolder(name);
  try {
    const gzipped = new Response(bytesOf(base64)).body;
    return await new Response(gzipped.pipeThrough(new DecompressionStream("gzip"))).json();
  } catch {
    const advice = inline ? "Run" : `Delete ${name}.css from the folder beside this page, and run`;
    throw new Error(`Some of the responses are damaged. ${advice} dsrlhf report again.`);
  }
}

function readCachedBlock(name) {
  const block = cachedBlocks.get(name) ?? readBlock(name);
  cachedBlocks.delete(name);
  cachedBlocks.set(name, block);
  if (cachedBlocks.size > CACHED_BLOCKS) cachedBlocks.delete(cachedBlocks.keys().next().value);
  block.catch(() => cachedBlocks.delete(name)); // the folder may be put back
  return block;
}

// A run's responses, as viewer.py laid them out. A row is a number, and a mask has a 1 for each row that is chosen.

// As _Kind in viewer.py.
const KINDS = ["Training", "Validation", "Abandoned training", "Abandoned validation", "Evaluation"];
const LABELS = ["source", "model"]; // columns with few different texts

const isAbandoned = (kind) => KINDS[kind].startsWith("Abandoned");
const folderOf = (kind) => KINDS[kind].split(" ").at(-1).toLowerCase();
const asShown = (value) => (Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));

// An episode is a list of turns, which are as in samples.py: [role, name, passages], each [kind, name, text].
function textsOfEpisode(episode) {
  return episode.flatMap(([, tool, passages]) => [tool, ...passages.flatMap(([, name, text]) => [name, text])]);
}

class Rows {
  static async read(manifest) {
    const rows = new Rows(manifest.texts);
    let first = 0;
    for (const block of manifest.index) {
      rows.fill(first, await readBlock(block.name));
      first += block.rows;
    }
    return rows;
  }

  constructor(textBlocks) {
    this.count = 0;
    this.textBlocks = []; // each has the rows from `first` up to `end`
    for (const block of textBlocks) {
      this.textBlocks.push({ name: block.name, first: this.count, end: this.count + block.rows });
      this.count += block.rows;
    }
    this.kind = new Uint8Array(this.count);
    this.step = new Float64Array(this.count);
    this.attempt = new Uint32Array(this.count);
    this.group = new Float64Array(this.count); // NaN where there is none, as for a score
    this.score = new Float64Array(this.count);
    this.identity = new Float64Array(this.count); // of the prompt
    for (const label of LABELS) this[label] = new Uint32Array(this.count);
    this.numbers = { source: new Map(), model: new Map() }; // by name, with "" for none
    this.orders = new Map();
  }

  fill(first, columns) {
    this.kind.set(columns.kind, first);
    this.step.set(columns.step, first);
    this.attempt.set(columns.attempt, first);
    this.identity.set(columns.identity, first);
    for (let at = 0; at < columns.step.length; at++) {
      for (const label of LABELS) {
        const [numbers, name] = [this.numbers[label], columns[label][at] ?? ""];
        if (!numbers.has(name)) numbers.set(name, numbers.size);
        this[label][first + at] = numbers.get(name);
      }
      this.group[first + at] = columns.group[at] ?? NaN;
      this.score[first + at] = columns.score[at] ?? NaN;
    }
    this.names = Object.fromEntries(LABELS.map((label) => [label, [...this.numbers[label].keys()]]));
  }

  // Ranges are inclusive, and null means any. A score counts as it is shown too.
  filter({ kind, source, model, follow, steps, scores }) {
    const within = (value, [from, to]) => (from === null || value >= from) && (to === null || value <= to);
    const mask = new Uint8Array(this.count);
    for (let row = 0; row < this.count; row++) {
      mask[row] =
        this.kind[row] === kind &&
        (source === null || this.source[row] === source) &&
        (model === null || this.model[row] === model) &&
        (follow === null || this.identity[row] === follow) &&
        within(this.step[row], steps) &&
        (within(this.score[row], scores) || within(asShown(this.score[row]), scores));
    }
    return mask;
  }

  // A row's file and its place there. Unlike its number, that holds while the run goes on, or abandons its step.
  nameOf(row) {
    const sameFile = (other) => ["kind", "step", "attempt"].every((name) => this[name][other] === this[name][row]);
    let first = row;
    while (first > 0 && sameFile(first - 1)) first--;
    return [folderOf(this.kind[row]), this.step[row], this.attempt[row], row - first].join(".");
  }

  // null if there is none.
  named(name) {
    const [folder, ...numbers] = name.split(".");
    const [step, attempt, place] = numbers.map(Number);
    const inFile = (row) =>
      this.step[row] === step && this.attempt[row] === attempt && folderOf(this.kind[row]) === folder;
    const first = this.kind.findIndex((_, row) => inFile(row));
    return first >= 0 && inFile(first + place) ? first + place : null;
  }

  // Every row. Among equal scores the latest is first, and rows without a score are last.
  inOrder(order) {
    if (!this.orders.has(order)) {
      const rows = new Uint32Array(this.count).map((_, row) => row);
      if (order !== "earliest") rows.reverse();
      if (order === "highest" || order === "lowest") {
        const sign = order === "highest" ? -1 : 1;
        const keys = this.score.map((score) => (Number.isNaN(score) ? Number.MAX_VALUE : sign * score));
        rows.sort((one, other) => keys[one] - keys[other]);
      }
      this.orders.set(order, rows);
    }
    return this.orders.get(order);
  }

  // The responses to the same prompt in the same step, with that row among them.
  groupOf(row) {
    const columns = [this.group, this.step, this.attempt, this.kind];
    const members = [];
    for (let other = 0; other < this.count; other++) {
      if (this.step[other] !== this.step[row]) continue;
      if (other === row || columns.every((column) => column[other] === column[row])) members.push(other);
    }
    return members;
  }

  // All of a row's columns.
  async read(row) {
    const block = this.textBlocks.find((block) => row < block.end);
    const columns = await readCachedBlock(block.name);
    const at = row - block.first;
    let promptAt = at;
    while (columns.prompt[promptAt] === null) promptAt--;
    return {
      ...Object.fromEntries(Object.entries(columns).map(([name, column]) => [name, column[at]])),
      row,
      prompt: columns.prompt[promptAt],
      history: columns.history[promptAt],
      response: columns.response[at] ?? "",
      episode: columns.episode?.[at] ?? [],
      turns: columns.turns?.[at] ?? null,
      error: columns.error?.[at] ?? "",
      step: this.step[row],
      attempt: this.attempt[row],
      kind: this.kind[row],
      group: folderOf(this.kind[row]) === "evaluation" ? NaN : this.group[row],
      score: this.score[row],
      source: this.names.source[this.source[row]],
      model: this.names.model[this.model[row]],
    };
  }
}

// Looks for text in the prompts, responses and episodes, a block at a time.

const BLOCKS_READ_AHEAD = 4;

// It matches that very text, in upper or lower case.
function patternFor(text) {
  return new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");
}

class Search {
  // `candidates` is a mask. A block without any is never read.
  constructor(rows, candidates, pattern, earliestFirst) {
    this.candidates = candidates;
    this.pattern = pattern;
    this.blocks = rows.textBlocks.filter((block) => candidates.subarray(block.first, block.end).includes(1));
    if (!earliestFirst) this.blocks.reverse();
    this.hits = new Uint8Array(rows.count);
    this.searchedBlocks = 0;
    this.stopped = false;
  }

  get finished() {
    return this.searchedBlocks === this.blocks.length;
  }

  async run(onProgress) {
    const reading = [];
    let requested = 0;
    for (const block of this.blocks) {
      while (reading.length < BLOCKS_READ_AHEAD && requested < this.blocks.length) {
        const columns = readBlock(this.blocks[requested++].name);
        columns.catch(() => {}); // it is reported in its turn, unless the search has ended by then
        reading.push(columns);
      }
      const columns = await reading.shift();
      if (this.stopped) return;
      const foundAny = this.searchBlock(block, columns);
      this.searchedBlocks++;
      await onProgress(foundAny);
    }
  }

  searchBlock(block, columns) {
    let foundAny = false;
    let inPrompt = false;
    for (let row = block.first; row < block.end; row++) {
      const prompt = columns.prompt[row - block.first];
      if (prompt !== null) {
        const texts = [prompt, ...textsOfEpisode(columns.history[row - block.first])];
        inPrompt = texts.some((text) => this.pattern.test(text));
      }
      if (this.candidates[row] && (inPrompt || this.isInReplies(columns, row - block.first))) {
        this.hits[row] = 1;
        foundAny = true;
      }
    }
    return foundAny;
  }

  isInReplies(columns, at) {
    const matches = (text) => Boolean(text) && this.pattern.test(text);
    if (matches(columns.response[at]) || matches(columns.error?.[at])) return true;
    const episode = columns.episode?.[at];
    return Boolean(episode) && textsOfEpisode(episode).some(matches);
  }
}

// Elements for a row and for a group. A user's or a model's text only ever becomes a text node.

const PREVIEW_CHARACTERS = 240;
const PREVIEW_CHARACTERS_BEFORE_MATCH = 30;
const MAX_HIGHLIGHTS = 100; // in one text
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
  return String(asShown(value));
}

function formatSigned(value) {
  return (value > 0 ? "+" : "") + formatNumber(value);
}

// The text in pieces, with the search's matches highlighted.
function highlighted(text, pattern) {
  if (!text) return [element("i", "label", "empty")];
  const pieces = [];
  let rest = text;
  for (let count = 0; pattern && count < MAX_HIGHLIGHTS; count++) {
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
  return highlighted(part, pattern);
}

function metric(name, value, className = "") {
  return element("span", `metric ${className}`, element("span", "label", `${name} `), element("b", "", value));
}

function scoreAndAdvantage(reply) {
  const metrics = [metric("score", formatNumber(reply.score), "score")];
  if (reply.advantage !== null) {
    const sign = reply.advantage > 0 ? "positive" : reply.advantage < 0 ? "negative" : "";
    metrics.push(metric("advantage", formatSigned(reply.advantage), `advantage ${sign}`));
  }
  return metrics;
}

// The last reply, unless the search matched only elsewhere in the episode or there is no reply.
function textToPreview(reply, pattern) {
  const texts = [reply.response, reply.error, ...textsOfEpisode(reply.episode)].filter(Boolean);
  const isInPrompt = pattern?.test(reply.prompt);
  const matching = pattern && !isInPrompt ? texts.find((text) => pattern.test(text)) : undefined;
  return matching ?? (reply.error || reply.response);
}

// The last message, unless the search matched only an earlier one.
function promptToPreview(reply, pattern) {
  return [reply.prompt, ...textsOfEpisode(reply.history)].find((text) => pattern?.test(text)) ?? reply.prompt;
}

function renderSummary(reply, pattern, hasSteps) {
  const place = hasSteps ? [`step ${reply.step}`] : [];
  if (reply.model) place.push(reply.model);
  if (isAbandoned(reply.kind)) place.push(`abandoned attempt ${reply.attempt}`);
  if (!Number.isNaN(reply.group)) place.push(`group ${reply.group}`);
  if (reply.turns !== null) place.push(`${reply.turns}\u00a0${reply.turns === 1 ? "turn" : "turns"}`);
  return element(
    "summary",
    "",
    element(
      "span",
      "place label",
      element("span", "position", place.join(" \u00b7 ")),
      element("bdi", "source", reply.source),
      element("button", "follow", "Follow this prompt"),
    ),
    element(
      "span",
      "previews",
      element("span", "preview label", ...preview(promptToPreview(reply, pattern), pattern)),
      element("span", "preview", ...preview(textToPreview(reply, pattern), pattern)),
    ),
    element("span", "scores", ...scoreAndAdvantage(reply)),
  );
}

function renderPassage([kind, name, text], pattern) {
  const passage = element("div", `passage ${kind}`);
  if (name) passage.append(element("b", "", ...highlighted(name, pattern)));
  if (text) passage.append(element("span", "", ...highlighted(text, pattern)));
  return passage;
}

function renderTurn([role, name, passages], pattern) {
  const label = name ? [role, " \u00b7 ", ...highlighted(name, pattern)] : [role];
  const body = passages.length ? passages.map((passage) => renderPassage(passage, pattern)) : highlighted("", null);
  return element("div", role === "assistant" ? "turn own" : "turn", element("div", "label role", ...label), ...body);
}

// How many turns before the first reply all of them have. An environment may start each one differently.
function sharedTurns(replies) {
  const isShared = (turn, at) => replies.every((reply) => JSON.stringify(reply.episode[at]) === JSON.stringify(turn));
  const episode = replies[0].episode;
  const firstOwn = episode.findIndex((turn, at) => turn[0] === "assistant" || !isShared(turn, at));
  return firstOwn === -1 ? episode.length : firstOwn;
}

function renderText(reply, firstTurn, pattern) {
  if (!reply.episode.length) return element("div", "text", ...highlighted(reply.response, pattern));
  return element("div", "episode", ...reply.episode.slice(firstTurn).map((turn) => renderTurn(turn, pattern)));
}

function renderNotes(reply, endings) {
  const notes = [];
  if (Object.hasOwn(endings, reply.finish_reason)) notes.push(endings[reply.finish_reason]);
  else if (reply.finish_reason && reply.finish_reason !== "stop") notes.push(`ended by ${reply.finish_reason}`);
  if (reply.kept === false && !reply.error) notes.push("not trained on");
  return element("div", "notes", notes.join(", "));
}

function renderReply(reply, isChosen, firstTurn, pattern, endings) {
  const parts = Object.keys(reply)
    .filter((name) => (name.startsWith("reward/") || name === "independent") && reply[name] !== null)
    .map((name) => metric(name.replace(/^reward\//, ""), formatNumber(reply[name])));
  const error = reply.error ? [element("div", "ending", ...highlighted(reply.error, pattern))] : [];
  return element(
    "div",
    isChosen ? "reply chosen" : "reply",
    ...(reply.model ? [element("div", "label model", reply.model)] : []),
    element("div", "", ...scoreAndAdvantage(reply)),
    element("div", "parts", ...parts),
    renderNotes(reply, endings),
    ...error,
    renderText(reply, firstTurn, pattern),
    ...(reply.verdict ? [element("div", "passage reasoning", `The judge: ${reply.verdict}`)] : []),
  );
}

// The best score comes first.
function renderGroup(replies, chosen, pattern, endings) {
  const sortKey = (reply) => (Number.isNaN(reply.score) ? -Number.MAX_VALUE : reply.score);
  const shared = sharedTurns(replies);
  const sideBySide = element("div", "replies");
  for (const reply of [...replies].sort((one, other) => sortKey(other) - sortKey(one))) {
    sideBySide.append(renderReply(reply, reply.row === chosen.row, shared, pattern, endings));
  }
  const before = shared ? chosen.episode.slice(0, shared) : chosen.history;
  const prompt = before.length
    ? element("div", "prefix", ...before.map((turn) => renderTurn(turn, pattern)))
    : element("div", "text prompt", ...highlighted(chosen.prompt, pattern));
  return element("div", chosen.episode.length ? "group episodes" : "group", prompt, sideBySide);
}

// Each box of text goes to its first match, and the page to the chosen reply and its match, or else to the prompt's.
function bringIntoView(group) {
  for (const box of group.querySelectorAll(".text, .passage")) {
    const mark = box.querySelector("mark");
    if (mark) box.scrollTop += mark.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 3;
  }
  const chosen = group.querySelector(".chosen");
  const match = chosen.querySelector("mark") ?? group.firstChild.querySelector("mark");
  for (const target of [chosen, match]) target?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// Joins a viewer's form to its page of results.

const PAGE_ROWS = 20;
const TYPING_PAUSE_MS = 200;
const REDRAW_MS = 250; // during a search

const counted = (count) => count.toLocaleString("en-US");

// From two fields, either of which may hold both ends, as in 5-10.
function readRange(fields) {
  const number = String.raw`([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)`;
  const form = new RegExp(`^${number}(?:\\s*(?:-|\\.\\.|to|:)\\s*${number})?$`, "i");
  let range = [null, null];
  fields.forEach((field, end) => {
    const text = field.value.normalize("NFKC").replace(/[\u2010-\u2015\u2212]/g, "-").replace("..", " to ").trim();
    if (!text) return;
    const [, first, second] = form.exec(text) ?? [];
    if (first === undefined) throw new Error(`${field.ariaLabel}: write a number such as 0.5, or a range such as 5-10.`);
    if (second === undefined) range[end] = Number(first);
    else range = [Number(first), Number(second)].sort((one, other) => one - other);
  });
  return range;
}

class Viewer {
  // `onChange` hears of what the reader does, with the name of the field while they type.
  constructor(root, onChange) {
    this.root = root;
    this.onChange = onChange;
    this.manifest = JSON.parse(root.dataset.manifest);
    this.opened = null; // the row that the reader opened last
    this.part = (name) => root.querySelector(`[data-part="${name}"]`);
    this.form = root.querySelector("form");
    this.fields = this.form.elements;
    this.endings = JSON.parse(root.dataset.endings); // words for each finish_reason
    this.search = null;
    this.pattern = null;
    this.page = 0;
    this.drawn = new Map(); // the elements on show, by row
    this.pendingTasks = 0;
    this.draws = 0;
    this.typingTimer = null;
  }

  async open() {
    this.root.hidden = false;
    if (!window.DecompressionStream) throw new Error("This browser is too old to unpack the responses.");
    this.rows = await Rows.read(this.manifest);
    this.fillChoices();
    this.listen();
    this.form.hidden = false;
    this.defaults = Object.fromEntries(new FormData(this.form));
  }

  // What differs from a page that was just opened, as texts.
  get state() {
    const state = Object.fromEntries([...new FormData(this.form)].filter(([name, text]) => text !== this.defaults[name]));
    if (this.opened !== null) state.open = this.rows.nameOf(this.opened);
    else if (this.page) state.page = String(this.page + 1);
    return state;
  }

  async show(state) {
    for (const [name, usual] of Object.entries(this.defaults)) {
      const field = this.fields[name];
      field.value = state[name] ?? usual;
      if (field.selectedIndex < 0) field.value = usual;
    }
    const row = state.open ? this.rows.named(state.open) : null;
    if (row !== null) this.fields.kind.value = KINDS[this.rows.kind[row]];
    await this.query();
    const found = this.rows.inOrder(this.fields.order.value).filter((other) => this.matches[other]);
    const place = row === null ? ((Math.floor(Number(state.page)) || 1) - 1) * PAGE_ROWS : found.indexOf(row);
    this.page = Math.floor(Math.max(Math.min(place, found.length - 1), 0) / PAGE_ROWS);
    if (this.page) await this.draw();
    if (this.drawn.has(row)) await this.openRow(row);
    else if (state.open) throw new Error("The response that this address names is not in the report.");
  }

  async openRow(row) {
    const item = this.drawn.get(row);
    this.opened = row;
    item.open = true;
    bringIntoView(await item.group());
  }

  follow(row) {
    const kind = this.fields.kind.value;
    const state = { ...(row !== null && { follow: String(this.rows.identity[row]), order: "earliest" }), kind };
    this.whileBusy(async () => {
      await this.show(state);
      this.onChange(this);
      this.root.scrollIntoView();
    });
  }

  // Runs it with the viewer marked as busy, and shows what goes wrong.
  async whileBusy(task) {
    this.pendingTasks++;
    this.root.setAttribute("aria-busy", "true");
    try {
      await task();
    } catch (error) {
      this.part("error").textContent = printable(error.message);
      if (!this.rows) this.part("status").textContent = "";
    }
    this.pendingTasks--;
    this.root.setAttribute("aria-busy", String(this.pendingTasks > 0 || this.typingTimer !== null));
  }

  fillChoices() {
    const counts = KINDS.map(() => 0);
    for (const kind of this.rows.kind) counts[kind]++;
    counts.forEach((count, kind) => {
      const leads = this.manifest.was_stopped && KINDS[kind] === "Abandoned training";
      if (count) this.fields.kind.add(new Option(`${KINDS[kind]} (${counted(count)})`, KINDS[kind], leads, leads));
    });
    for (const label of LABELS) {
      const names = [...this.rows.names[label]].sort();
      for (const name of names) this.fields[label].add(new Option(printable(name) || "(none)", name || "(none)"));
      this.fields[label].parentElement.hidden = !names.some(Boolean);
    }
  }

  listen() {
    const queryAfter = (pause, typedInto) => {
      clearTimeout(this.typingTimer);
      this.root.setAttribute("aria-busy", "true");
      this.typingTimer = setTimeout(() => {
        this.typingTimer = null;
        this.whileBusy(() => this.query());
        this.onChange(this, typedInto);
      }, pause);
    };
    const turnPage = (by) => {
      this.page += by;
      this.opened = null;
      this.whileBusy(() => this.draw());
      this.onChange(this);
      if (this.root.getBoundingClientRect().top < 0) this.root.scrollIntoView();
    };
    this.form.oninput = (event) => {
      if (event.target === this.fields.order) turnPage(-this.page); // the same rows match
      else if (event.target.tagName === "SELECT") queryAfter(0);
      else queryAfter(TYPING_PAUSE_MS, event.target.name);
    };
    this.form.onsubmit = (event) => {
      event.preventDefault();
      queryAfter(0);
    };
    this.part("previous").onclick = () => turnPage(-1);
    this.part("next").onclick = () => turnPage(1);
    this.part("unfollow").onclick = () => this.follow(null);
    this.part("stop").onclick = () => {
      this.search.stopped = true;
      this.whileBusy(() => this.draw());
    };
  }

  async query() {
    const { fields, rows } = this;
    const kind = KINDS.indexOf(fields.kind.value);
    const numberOf = (label) => rows.numbers[label].get(fields[label].value) ?? rows.numbers[label].get("");
    const [source, model] = LABELS.map((label) => (fields[label].value ? numberOf(label) : null));
    const [steps, scores] = ["step", "score"].map((name) => readRange([fields[`${name}From`], fields[`${name}To`]]));
    const follow = fields.follow.value ? Number(fields.follow.value) : null;
    const candidates = rows.filter({ kind, source, model, follow, steps, scores });
    const text = fields.text.value;

    if (this.search) this.search.stopped = true;
    this.pattern = text ? patternFor(text) : null;
    this.search = text ? new Search(this.rows, candidates, this.pattern, this.fields.order.value === "earliest") : null;
    this.matches = this.search ? this.search.hits : candidates;
    this.page = 0;
    this.opened = null;
    this.drawn = new Map();
    this.part("following").hidden = follow === null;
    this.part("error").textContent = "";
    this.part("abandoned").hidden = !isAbandoned(kind);
    await (this.search ? this.runSearch(this.search) : this.draw());
  }

  async runSearch(search) {
    let drawnAt = -Infinity;
    try {
      await search.run(async (foundAny) => {
        const hasFirstHits = foundAny && !this.drawn.size;
        if (hasFirstHits || performance.now() - drawnAt > REDRAW_MS) {
          await this.draw();
          drawnAt = performance.now();
        }
      });
    } finally {
      search.stopped = true;
      if (search === this.search) await this.draw();
    }
  }

  async draw() {
    const draw = ++this.draws;
    const { matches, pattern } = this;
    const first = this.page * PAGE_ROWS;
    const ordered = this.rows.inOrder(this.fields.order.value);
    const shown = [];
    let total = 0;
    for (let at = 0; at < ordered.length; at++) {
      if (!matches[ordered[at]]) continue;
      if (total >= first && shown.length < PAGE_ROWS) shown.push(ordered[at]);
      total++;
    }
    this.showProgress(total);
    this.part("pager").hidden = total <= PAGE_ROWS;
    this.part("range").textContent = `${counted(first + 1)} to ${counted(first + shown.length)}`;
    this.part("previous").disabled = first === 0;
    this.part("next").disabled = first + PAGE_ROWS >= total;

    // Rows that are on show keep their elements, so that an open group stays open while a search goes on.
    const list = this.part("results");
    let items = [];
    try {
      items = await Promise.all(shown.map((row) => this.drawn.get(row) ?? this.renderRow(row, pattern)));
    } finally {
      if (draw === this.draws && matches === this.matches) {
        this.drawn = new Map(items.map((item, at) => [shown[at], item]));
        const inPlace = items.every((item, at) => item === list.children[at]);
        if (!inPlace || items.length !== list.children.length) list.replaceChildren(...items);
      }
    }
  }

  showProgress(total) {
    const search = this.search;
    let status = `${counted(total)} ${total === 1 ? "response" : "responses"}`;
    if (search && !search.finished) {
      const percent = Math.floor((100 * search.searchedBlocks) / search.blocks.length);
      status += search.stopped ? `. The search stopped at ${percent}%` : ` so far, with ${percent}% searched`;
    }
    this.part("status").textContent = status;
    this.part("stop").hidden = !search || search.finished || search.stopped;
  }

  async renderRow(row, pattern) {
    const reply = await this.rows.read(row);
    const summary = renderSummary(reply, pattern, this.manifest.has_steps);
    const item = element("details", "", summary);
    const render = async () => {
      const replies = await Promise.all(this.rows.groupOf(row).map((member) => this.rows.read(member)));
      if (!summary.nextSibling) item.append(renderGroup(replies, reply, pattern, this.endings));
    };
    item.group = async () => summary.nextSibling ?? (await render(), summary.nextSibling);
    item.ontoggle = () => item.open && !summary.nextSibling && this.whileBusy(item.group);
    summary.onclick = (event) => {
      event.preventDefault();
      if (event.target.matches(".follow")) return this.follow(row);
      if (item.open) [item.open, this.opened] = [false, null];
      else this.whileBusy(() => this.openRow(row));
      this.onChange(this);
    };
    return item;
  }
}
