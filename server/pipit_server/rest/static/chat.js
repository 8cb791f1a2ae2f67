// The Chat tab.

import { element, find } from "./dom.js";
import { Reply } from "./reply.js";
import { generationFields, samplingIsValid } from "./settings.js";
import { Streamer } from "./streaming.js";

const form = find("#chat");
const { system, thinking, message, clear } = form.elements;
const turns = find(".turns", form);
const streamer = new Streamer(form);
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

async function run() {
  if (running || !message.value.trim() || !samplingIsValid()) return;
  const [content, reply] = [message.value, new Reply({ hasCodeBlocks: true })];
  running = body();
  const turn = element("div", "turn", element("div", "said", content), element("p", "hint", running.model), reply.view);
  find(".failed", turns)?.remove();
  turns.append(turn);
  message.value = "";
  clear.disabled = true;
  const ending = await streamer.run(running, reply);
  running = null;
  clear.disabled = false;
  if (ending === "finished" || (ending === "stopped" && !reply.isBlank)) {
    const thoughts = reply.reasoning && { reasoning: reply.reasoning };
    history.push({ role: "user", content }, { role: "assistant", content: reply.text, ...thoughts });
    return;
  }
  // The message goes back to be tried again, before anything typed since. What came stays until then.
  message.value = message.value ? `${content}\n${message.value}` : content;
  if (reply.isBlank) turn.remove();
  else turn.classList.add("failed");
}

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
clear.addEventListener("click", () => {
  history = [];
  turns.replaceChildren();
  streamer.clear();
  message.focus();
});

export const chat = {
  form,
  samples: true,
  takes: (model) => model.chat,
  lacking: "No model here has a chat template. Try: pipit serve HuggingFaceTB/SmolLM2-135M-Instruct",
  request: () => ["generate", streamer.repeatable(running ?? body())],
  run,
  stop: streamer.stop,
};
