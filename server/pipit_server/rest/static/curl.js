// "Copy as curl".

import { apiKey } from "./api.js";
import { find } from "./dom.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export async function copyAsCurl(route, body) {
  const lines = [`curl ${body.stream === true ? "-N " : ""}${quoted(new URL(route, location.href).href)}`];
  // By its variable, because a command gets pasted where a key should not be.
  if (apiKey()) lines.push('-H "Authorization: Bearer $PIPIT_API_KEY"');
  const isFile = body instanceof File;
  lines.push(isFile ? `--data-binary ${quoted(`@${body.name}`)}` : `-d ${quoted(JSON.stringify(body))}`);
  const command = lines.join(" \\\n  ");

  const text = find("#curl pre");
  text.textContent = command;
  // Only a page from localhost or over TLS may write to the clipboard.
  const isCopied = await navigator.clipboard?.writeText(command).then(() => true, () => false);
  find("#curl-title").textContent = isCopied ? "Copied to the clipboard" : "Copy this command";
  find("#curl").showModal();
  if (!isCopied) getSelection().selectAllChildren(text);
}
