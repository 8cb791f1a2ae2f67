// The choice of model, and the sampling controls.

import { find } from "./dom.js";

const form = find("#settings");
const picker = form.elements.model;
const choices = new Map();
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
    if (input.value === "") continue;
    const isText = input.name === "stop";
    fields[input.name] = isText ? input.value.replaceAll("\\n", "\n") : input.valueAsNumber;
  }
  return fields;
}

function describeModel() {
  const model = chosenModel();
  const compact = new Intl.NumberFormat("en", { notation: "compact" });
  const facts = model ? [`${compact.format(model.parameters)} parameters`, model.dtype] : [];
  if (model?.context_length) facts.push(`context\u00a0${model.context_length}`);
  find("#about").textContent = facts.join(" · ");
}

onModelChange(() => choices.set(tab, picker.value));
onModelChange(describeModel);
form.addEventListener("submit", (event) => event.preventDefault());
for (const slider of form.querySelectorAll("[type=range]")) {
  const show = () => (slider.previousElementSibling.textContent = slider.valueAsNumber.toFixed(2));
  slider.addEventListener("input", show);
  show();
}
