// The Generate tab.

import { copyAsCurl } from "./curl.js";
import { find } from "./dom.js";
import { Reply } from "./reply.js";
import { generationFields, samplingIsValid } from "./settings.js";
import { Follower, isStreaming, repeatable, streamInto } from "./streaming.js";

const form = find("#generate");
const output = find(".output", form);
const follower = new Follower(output);
const body = () => ({ prompt: form.elements.prompt.value, ...generationFields() });

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (isStreaming(form) || !samplingIsValid()) return;
  const reply = new Reply(form.elements.prompt.value);
  output.replaceChildren(reply.view);
  output.scrollIntoView({ block: "nearest" });
  streamInto(form, body(), reply, follower);
});
form.elements.curl.addEventListener("click", () => copyAsCurl("generate", repeatable(form, body())));

export const generate = {
  form,
  samples: true,
  takes: (model) => model.kind === "decoder",
  lacking: "This server has no language model. Try: pipit serve openai-community/gpt2",
  use: follower.follow,
};
