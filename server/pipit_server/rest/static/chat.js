// The Chat tab.

import { copyAsCurl } from "./curl.js";
import { element, find, say } from "./dom.js";
import { Reply } from "./reply.js";
import { generationFields, samplingIsValid } from "./settings.js";
import { isStreaming, repeatable, streamInto } from "./streaming.js";

const form = find("#chat");
const { system, message, clear, curl } = form.elements;
const turns = find(".turns", form);
let history = [];

/** With no new message, it is the request that got the last reply. */
function body() {
  const opening = system.value ? [{ role: "system", content: system.value }] : [];
  const isNew = message.value || !history.length;
  const said = isNew ? [...history, { role: "user", content: message.value }] : history.slice(0, -1);
  return { messages: [...opening, ...said], ...generationFields() };
}

async function send() {
  const [request, content, reply] = [body(), message.value, new Reply()];
  const said = element("div", "said", content);
  const name = element("p", "hint", request.model);
  turns.append(said, name, reply.view);
  message.value = "";
  turns.scrollTop = turns.scrollHeight;
  clear.disabled = true;
  await streamInto(form, request, reply, follow);
  clear.disabled = false;
  if (reply.text) {
    history.push({ role: "user", content }, { role: "assistant", content: reply.text });
  } else {
    // Nothing came, so the message goes back to be tried again.
    for (const part of [said, name, reply.view]) part.remove();
    message.value ||= content;
  }
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function follow() {
  const fromEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight;
  if (fromEnd < 100) turns.scrollTop = turns.scrollHeight;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!isStreaming(form) && samplingIsValid()) send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
clear.addEventListener("click", () => {
  history = [];
  turns.replaceChildren();
  find(".summary", form).textContent = "";
  say(find(".error", form));
  message.focus();
});
curl.addEventListener("click", () => copyAsCurl("generate", repeatable(form, body())));

export const chat = {
  form,
  samples: true,
  takes: (model) => model.chat,
  lacking: "No model here has a chat template. Try: pipit serve HuggingFaceTB/SmolLM2-135M-Instruct",
};
