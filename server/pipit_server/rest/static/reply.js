// A reply's tokens, shaded by probability, with the alternatives for the one that is pointed at.

import { bar, element, find, madeVisible } from "./dom.js";

const rivals = find("#rivals");
const scoresOf = new WeakMap();
let chosen = null;

export class Reply {
  text = "";
  reasoning = "";
  #thoughts = Object.assign(element("details", "thoughts", element("summary", "", "Thoughts")), { open: true });
  #unplacedText = "";
  #unplacedTokens = [];
  #line = []; // the spans since the last line break
  #code = null; // the block that is open, and its fence

  constructor({ prompt = "", hasCodeBlocks = false }) {
    this.hasCodeBlocks = hasCodeBlocks;
    this.view = element("div", "reply", element("span", "prompt", prompt));
    Object.assign(this.view, { tabIndex: 0, role: "group", ariaBusy: "true" });
    this.view.ariaLabel = "Reply. The arrow keys show each token's alternatives.";
    this.view.addEventListener("blur", () => choose(null));
    this.view.addEventListener("keydown", (event) => this.#step(event));
  }

  get isBlank() {
    return !this.text.trim() && !this.reasoning;
  }

  /**
   * The text is the truth, and tokens are matched to it: a character may take several tokens,
   * a special token takes no text, and the server holds back what could begin a stop string.
   */
  add({ text, logprobs, reasoning }) {
    if (reasoning) {
      if (!this.reasoning) this.view.append(this.#thoughts);
      this.reasoning += reasoning;
      this.#thoughts.append(reasoning);
    }
    const tokens = this.#unplacedTokens;
    tokens.push(...logprobs);
    if (text && !this.text) this.#dropTokensBefore(text);
    this.text += text;
    this.#unplacedText += text;
    while (this.#unplacedText && tokens.length) {
      const [rest, first] = [this.#unplacedText, tokens[0].text];
      if (rest.startsWith(first)) this.#place(first.length, 1);
      else if (first.startsWith(rest)) return;
      else if (first.includes("\ufffd") || tokens.length === 1) this.#placeTogether();
      else if (first.trim() && rest.startsWith(first.trimStart())) this.#place(first.trimStart().length, 1);
      else tokens.shift();
    }
  }

  finish(note) {
    if (this.#unplacedText) this.#place(this.#unplacedText.length, 1);
    this.#endLine();
    if (note) this.view.append(element("p", "notice", note));
    this.view.ariaBusy = "false";
  }

  /** The tokens of the reasoning and of its markers are no part of the text. */
  #dropTokensBefore(text) {
    const tokens = this.#unplacedTokens;
    const closing = tokens.findLastIndex((token) => /^(<\/think>|\[\/THINK\]|<channel\|>|<response>)$/.test(token.text));
    const begins = (token, at) => at > closing && token.text.trim() && text.startsWith(token.text.trimStart());
    if (this.reasoning || closing >= 0) tokens.splice(0, Math.max(tokens.findIndex(begins), closing + 1));
  }

  /** Tokens that spell nothing by themselves share the text up to the next one that does. */
  #placeTogether() {
    const [rest, tokens] = [this.#unplacedText, this.#unplacedTokens];
    const next = tokens.findIndex((token, at) => at > 0 && rest.includes(token.text, 1));
    if (next < 0) this.#place(rest.length, tokens.length);
    else this.#place(rest.indexOf(tokens[next].text, 1), next);
  }

  #place(characters, count) {
    const tokens = this.#unplacedTokens.splice(0, count);
    const text = this.#unplacedText.slice(0, characters);
    this.#unplacedText = this.#unplacedText.slice(characters);
    // By the logarithm, or nearly every token of a small model would look equally unlikely.
    const surprise = -tokens.reduce((sum, token) => sum + token.logprob, 0);
    for (const piece of text.split(/(?<=\n)/)) {
      const span = element("span", "token", piece);
      span.style.setProperty("--shade", `${Math.min(11 * surprise, 80).toFixed()}%`);
      if (tokens.length) scoresOf.set(span, tokens[0]);
      (this.#code?.block ?? this.view).append(span);
      this.#line.push(span);
      if (piece.endsWith("\n")) this.#endLine();
    }
  }

  /** A line that is a fence of Markdown gives way to the start or the end of a block of code. */
  #endLine() {
    const spans = this.#line.splice(0);
    const line = spans.map((span) => span.textContent).join("").trim();
    const [, fence, language] = line.match(/^(`{3,}|~{3,})([^`]*)$/) ?? [];
    if (!this.hasCodeBlocks || !fence) return;
    if (this.#code && (language || !fence.startsWith(this.#code.fence))) return; // it is part of the code
    for (const span of spans) span.remove();
    this.#code = this.#code ? null : { fence, block: this.view.appendChild(element("pre")) };
  }

  #step(event) {
    const spans = [...this.view.querySelectorAll(".token")];
    const [at, last] = [spans.indexOf(chosen), spans.length - 1];
    const to = { ArrowRight: at + 1, ArrowLeft: at < 0 ? last : at - 1, Home: 0, End: last }[event.key];
    if (to === undefined || !spans[to]) return;
    event.preventDefault();
    spans[to].scrollIntoView({ block: "nearest" });
    choose(spans[to]);
  }
}

/** A token may hold only some of a character's bytes, and then only its id tells it from others. */
const labelOf = ({ id, text }) => madeVisible(text).replace(/\ufffd+/g, `‹bytes #${id}›`);

function choose(span) {
  chosen?.classList.remove("chosen");
  const token = span && scoresOf.get(span);
  chosen = token ? span : null;
  rivals.hidden = !token;
  if (!token) return;
  span.classList.add("chosen");
  const listed = token.top.some(({ id }) => id === token.id) ? token.top : [...token.top, token];
  rivals.replaceChildren(
    ...listed.map((rival) => bar(labelOf(rival), Math.exp(rival.logprob), rival.id === token.id)),
  );
}

addEventListener("pointerover", (event) => choose(event.target));
addEventListener("keydown", (event) => event.key === "Escape" && choose(null));
addEventListener("hashchange", () => choose(null));
