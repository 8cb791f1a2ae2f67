// The choice of model, and the sampling controls.

import { find } from "./dom.js";

const form = find("#settings");
const picker = form.elements.model;
const sliders = form.querySelectorAll("[type=range]");
const choices = new Map();
const moved = new Set(); // the other sliders only show the model's defaults
let tab = null;
let offered = [];

export const chosenModel = () => offered.find((model) => model.name === picker.value);
export const onModelChange = (listener) => picker.addEventListener("change", listener);
export const samplingIsValid = () => form.reportValidity();

/** Each tab keeps its choice, even through a time in which the server lacks that model. */
export function offerModels(toTab, models) {
  [tab, offered] = [toTab, models];
  picker.replaceChildren(...models.map((model) => new Option(model.name)));
  if (models.some((model) => model.name === choices.get(tab))) picker.value = choices.get(tab);
  if (models.length && !choices.has(tab)) choices.set(tab, picker.value);
  picker.disabled = !models.length;
  describeModel();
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
const label = (slider) => (slider.previousElementSibling.textContent = slider.valueAsNumber.toFixed(2));

function showDefaults() {
  const defaults = modelDefaults();
  form.elements.top_k.placeholder = defaults.top_k > 0 ? defaults.top_k : "off";
  for (const slider of sliders) {
    if (!moved.has(slider) && slider.name in defaults) slider.value = defaults[slider.name];
    label(slider);
  }
}

function describeModel() {
  const model = chosenModel();
  const compact = new Intl.NumberFormat("en", { notation: "compact" });
  const facts = model ? [`${compact.format(model.parameters)} parameters`, model.dtype] : [];
  if (model?.context_length) facts.push(`context\u00a0${model.context_length}`);
  find("#about").textContent = facts.join(" · ");
  showDefaults();
}

onModelChange(() => choices.set(tab, picker.value));
onModelChange(describeModel);
form.addEventListener("submit", (event) => event.preventDefault());
for (const slider of sliders) {
  slider.addEventListener("input", () => {
    moved.add(slider);
    label(slider);
  });
}
