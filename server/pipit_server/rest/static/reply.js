// A reply's tokens, shaded by probability, with the alternatives for the one that is pointed at.

import { bar, element, find, withVisibleSpaces } from "./dom.js";

const rivals = find("#rivals");
const scoresOf = new WeakMap();
let chosen = null;

export class Reply {
  text = "";
  #thoughts = element("span", "thoughts");
  #unplacedText = "";
  #unplacedTokens = [];

  constructor(prompt = "") {
    this.view = element("div", "reply", element("span", "prompt", prompt), this.#thoughts);
    Object.assign(this.view, { tabIndex: 0, role: "group", ariaBusy: "true" });
    this.view.ariaLabel = "Reply. The arrow keys show each token's alternatives.";
    this.view.addEventListener("pointerover", (event) => choose(event.target));
    this.view.addEventListener("pointerleave", (event) => {
      if (event.pointerType === "mouse") choose(null);
    });
    this.view.addEventListener("blur", () => choose(null));
    this.view.addEventListener("keydown", (event) => this.#step(event));
  }

  /**
   * The text is the truth, and tokens are matched to it: a character may take several tokens,
   * and the server holds text back while it could be the start of a stop string.
   */
  add({ text, logprobs, reasoning }) {
    if (reasoning) this.#thoughts.append(reasoning);
    if (reasoning && !text) return;
    this.text += text;
    this.#unplacedText += text;
    const tokens = this.#unplacedTokens;
    tokens.push(...logprobs);
    while (this.#unplacedText && tokens.length) {
      const [rest, first] = [this.#unplacedText, tokens[0].text];
      if (rest.startsWith(first)) this.#place(first.length, 1);
      else if (first.startsWith(rest)) return;
      else this.#placeTogether();
    }
  }

  finish() {
    if (this.#unplacedText) this.#place(this.#unplacedText.length, 1);
    this.view.ariaBusy = "false";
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
    const span = element("span", "token", this.#unplacedText.slice(0, characters));
    this.#unplacedText = this.#unplacedText.slice(characters);
    // By the logarithm, or nearly every token of a small model would look equally unlikely.
    const surprise = -tokens.reduce((sum, token) => sum + token.logprob, 0);
    span.style.setProperty("--shade", `${Math.min(11 * surprise, 80).toFixed()}%`);
    if (tokens.length) scoresOf.set(span, tokens[0]);
    this.view.append(span);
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

function choose(span) {
  chosen?.classList.remove("chosen");
  const token = span && scoresOf.get(span);
  chosen = token ? span : null;
  rivals.hidden = !token;
  if (!token) return;
  span.classList.add("chosen");
  const listed = token.top.some(({ id }) => id === token.id) ? token.top : [...token.top, token];
  rivals.replaceChildren(
    ...listed.map(({ id, text, logprob }) => bar(withVisibleSpaces(text), Math.exp(logprob), id === token.id)),
  );
  const box = span.getBoundingClientRect();
  const left = Math.min(box.left, document.documentElement.clientWidth - rivals.offsetWidth - 8);
  const fitsBelow = box.bottom + rivals.offsetHeight + 8 < innerHeight;
  const top = fitsBelow ? box.bottom + 6 : box.top - rivals.offsetHeight - 6;
  rivals.style.left = `${scrollX + Math.max(left, 8)}px`;
  rivals.style.top = `${scrollY + top}px`;
}

addEventListener("pointerdown", (event) => choose(event.target));
addEventListener("keydown", (event) => event.key === "Escape" && choose(null));
addEventListener("hashchange", () => choose(null));
