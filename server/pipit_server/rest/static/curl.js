// "Copy as curl".

import { apiKey } from "./api.js";
import { find } from "./dom.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function curlCommand(route, body) {
  const lines = [`curl ${quoted(new URL(route, location.href).href)}`];
  // By its variable, because a command gets pasted where a key should not be.
  if (apiKey()) lines.push('-H "Authorization: Bearer $PIPIT_API_KEY"');
  const isFile = body instanceof File;
  lines.push(isFile ? `--data-binary ${quoted(`@${body.name}`)}` : `-d ${quoted(JSON.stringify(body))}`);
  return lines.join(" \\\n  ");
}

export async function copyAsCurl(route, ...bodies) {
  const command = bodies.map((body) => curlCommand(route, body)).join("\n");

  find("#curl .hint").hidden = !apiKey();
  const text = find("#curl pre");
  text.textContent = command;
  // Before the clipboard answers, which can take long: until it is open, Esc would miss it.
  find("#curl-title").textContent = "Copy this command";
  find("#curl").showModal();
  // Only a page from localhost or over TLS may write to the clipboard.
  const isCopied = await navigator.clipboard?.writeText(command).then(() => true, () => false);
  if (isCopied) find("#curl-title").textContent = "Copied to the clipboard";
  else if (find("#curl").open) getSelection().selectAllChildren(text);
}
