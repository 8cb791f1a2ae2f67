// The Chat tab.

import { copyAsCurl } from "./curl.js";
import { element, find, say } from "./dom.js";
import { Reply } from "./reply.js";
import { generationFields, samplingIsValid } from "./settings.js";
import { Follower, isStreaming, repeatable, streamInto } from "./streaming.js";

const form = find("#chat");
const { system, thinking, message, clear, curl } = form.elements;
const turns = find(".turns", form);
const follower = new Follower(turns);
let history = [];
let running = null; // the request that is being answered

/** With no new message, it is the request that got the last reply. */
function body() {
  const opening = system.value ? [{ role: "system", content: system.value }] : [];
  const isNew = message.value || !history.length;
  const said = isNew ? [...history, { role: "user", content: message.value }] : history.slice(0, -1);
  const switches = thinking.value && { chat_template_kwargs: { enable_thinking: thinking.value === "on" } };
  return { messages: [...opening, ...said], ...switches, ...generationFields() };
}

async function send() {
  const [content, reply] = [message.value, new Reply()];
  running = body();
  const said = element("div", "said", content);
  const name = element("p", "hint", running.model);
  turns.append(said, name, reply.view);
  message.value = "";
  clear.disabled = true;
  await streamInto(form, running, reply, follower);
  running = null;
  clear.disabled = false;
  if (reply.text || reply.reasoning) {
    const thoughts = reply.reasoning && { reasoning: reply.reasoning };
    history.push({ role: "user", content }, { role: "assistant", content: reply.text, ...thoughts });
  } else {
    // Nothing came, so the message goes back to be tried again, before anything typed since.
    for (const part of [said, name, reply.view]) part.remove();
    message.value = message.value ? `${content}\n${message.value}` : content;
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!isStreaming(form) && message.value.trim() && samplingIsValid()) send();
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
curl.addEventListener("click", () => copyAsCurl("generate", repeatable(form, running ?? body())));

export const chat = {
  form,
  samples: true,
  takes: (model) => model.chat,
  lacking: "No model here has a chat template. Try: pipit serve HuggingFaceTB/SmolLM2-135M-Instruct",
  use: follower.follow,
};
