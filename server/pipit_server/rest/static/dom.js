// Small parts of the page. Strings only ever become text nodes, never markup.

export const find = (selector, within = document) => within.querySelector(selector);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function bar(label, share, isWinner, figure) {
  const fill = element("span", "fill");
  fill.style.width = `${100 * Math.min(Math.max(share, 0), 1)}%`;
  const score = share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
  return element(
    "div",
    isWinner ? "bar winner" : "bar",
    element("span", "label", label),
    element("span", "track", fill),
    element("span", "score", figure ?? score),
  );
}

const SIGNS = { " ": "·", "\n": "↵", "\t": "→" };

/** Every character that has no ink is shown as a sign, or by its number. */
export function madeVisible(text) {
  const numbered = (character) => `‹U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}›`;
  return text.replace(/[\p{C}\p{Z}\p{DI}\u2800]/gu, (character) => SIGNS[character] ?? numbered(character));
}

/** Shows a message in an element, which is hidden while there is none. */
export function say(target, message = "") {
  if (target.textContent !== message) target.textContent = message;
  target.hidden = !message;
}

/** Shows an error, which on a small screen may be far from what caused it. */
export function alarm(target, message, { canPass = false } = {}) {
  say(target, message);
  target.classList.toggle("passing", canPass);
  target.scrollIntoView({ block: "nearest" });
}
