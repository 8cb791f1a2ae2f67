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

export function withVisibleSpaces(text) {
  return text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
}

/** Shows a message in an element, which is hidden while there is none. */
export function say(target, message = "") {
  if (target.textContent !== message) target.textContent = message;
  target.hidden = !message;
}

/** Shows an error, which on a small screen may be far from what caused it. */
export function alarm(target, message) {
  say(target, message);
  target.scrollIntoView({ block: "nearest" });
}
