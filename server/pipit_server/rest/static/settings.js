// The choice of model, and the sampling controls.

import { find, say } from "./dom.js";

const form = find("#settings");
const picker = form.elements.model;
const sliders = form.querySelectorAll("[type=range]");
const choices = new Map();
const moved = new Set(); // the other sliders only show the model's defaults
let tab = null;
let offered = [];

export const chosenModel = () => offered.find((model) => model.name === picker.value);
export const samplingIsValid = () => form.reportValidity();

/** What a request is waiting for, if its model is one that loads on demand. */
export const loadingNews = () => (chosenModel().loaded ? "" : `Loading ${chosenModel().name}…`);

/** Each tab keeps its choice, even through a time in which the server lacks that model. */
export function offerModels(toTab, models) {
  const names = (list) => list.map((model) => model.name).join();
  // Only if they differ, or the list would close while it is being read.
  if (tab !== toTab || names(models) !== names(offered)) {
    const option = ({ name, on_demand }) => new Option(on_demand ? `${name} (on demand)` : name, name);
    picker.replaceChildren(...models.map(option));
    const choice = models.find(({ name }) => name === choices.get(toTab)) ?? models.find(({ loaded }) => loaded);
    if (choice) picker.value = choice.name;
    if (models.length && !choices.has(toTab)) choices.set(toTab, picker.value);
  }
  [tab, offered] = [toTab, models];
  if (models.length) describeModel(chosenModel());
  showSampling();
}

/** The fields of a request, but for its prompt. */
export function generationFields() {
  const fields = { model: chosenModel()?.name };
  for (const input of find("#sampling").elements) {
    if (input.type === "range" ? !moved.has(input) : input.value === "") continue;
    const isText = input.name === "stop";
    fields[input.name] = isText ? input.value.replaceAll("\\n", "\n") : input.valueAsNumber;
  }
  // One cut-off in a request can switch off the default of the other, which is still on screen.
  const { top_k, top_p } = modelDefaults();
  return "top_k" in fields || "top_p" in fields ? { top_k, top_p, ...fields } : fields;
}

const modelDefaults = () => chosenModel()?.[tab === "chat" ? "chat_defaults" : "prompt_defaults"] ?? {};

function showSampling() {
  const defaults = modelDefaults();
  form.elements.top_k.placeholder = defaults.top_k > 0 ? defaults.top_k : "off";
  for (const slider of sliders) {
    if (!moved.has(slider) && slider.name in defaults) slider.value = defaults[slider.name];
    say(slider.previousElementSibling, slider.valueAsNumber.toFixed(2));
  }
}

function describeModel({ parameters, loaded, dtype, context_length }) {
  const count = parameters.toLocaleString("en", { notation: "compact" });
  const facts = [`${count} parameters`, loaded ? dtype : "not loaded yet"];
  if (context_length) facts.push(`context\u00a0${context_length}`);
  say(find("#about"), facts.join(" · "));
}

picker.addEventListener("change", () => choices.set(tab, picker.value));
form.elements.defaults.addEventListener("click", () => {
  moved.clear();
  for (const input of find("#sampling").elements) input.value = "";
  showSampling();
});
form.addEventListener("input", ({ target }) => {
  moved.add(target);
  showSampling();
});
