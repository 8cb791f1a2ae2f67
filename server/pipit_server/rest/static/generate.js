// The Generate tab.

import { find } from "./dom.js";
import { Reply } from "./reply.js";
import { generationFields, samplingIsValid } from "./settings.js";
import { Streamer } from "./streaming.js";

const form = find("#generate");
const output = find(".output", form);
const streamer = new Streamer(form);
const body = () => ({ prompt: form.elements.prompt.value, ...generationFields() });

function run() {
  if (streamer.isRunning || !samplingIsValid()) return;
  const reply = new Reply({ prompt: form.elements.prompt.value });
  output.replaceChildren(reply.view);
  output.scrollIntoView({ block: "nearest" });
  streamer.run(body(), reply);
}

export const generate = {
  form,
  samples: true,
  takes: (model) => model.kind === "decoder",
  lacking: "This server has no language model. Try: pipit serve openai-community/gpt2",
  request: () => ["generate", streamer.repeatable(body())],
  run,
  stop: streamer.stop,
};
