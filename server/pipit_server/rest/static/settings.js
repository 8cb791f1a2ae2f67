// The choice of model, and the sampling controls.

import { find } from "./dom.js";

const form = find("#settings");
const picker = form.elements.model;
let offered = [];

export const chosenModel = () => offered.find((model) => model.name === picker.value);
export const onModelChange = (listener) => picker.addEventListener("change", listener);
export const samplingIsValid = () => form.reportValidity();

/** Keeps the choice if it is still on offer. */
export function offerModels(models) {
  const previous = picker.value;
  offered = models;
  picker.replaceChildren(...models.map((model) => new Option(model.name)));
  if (models.some((model) => model.name === previous)) picker.value = previous;
  picker.disabled = !models.length;
  describeModel();
}

/** The fields of a streamed request, but for its prompt. */
export function generationFields() {
  const fields = { model: chosenModel()?.name };
  for (const input of find("#sampling").elements) {
    if (input.value === "") continue;
    const isText = input.name === "stop";
    fields[input.name] = isText ? input.value.replaceAll("\\n", "\n") : input.valueAsNumber;
  }
  return { ...fields, logprobs: 5, stream: true };
}

function describeModel() {
  const model = chosenModel();
  const compact = new Intl.NumberFormat("en", { notation: "compact" });
  const facts = model ? [`${compact.format(model.parameters)} parameters`, model.dtype] : [];
  if (model?.context_length) facts.push(`context\u00a0${model.context_length}`);
  find("#about").textContent = facts.join(" · ");
}

onModelChange(describeModel);
form.addEventListener("submit", (event) => event.preventDefault());
for (const slider of form.querySelectorAll("[type=range]")) {
  const show = () => (slider.previousElementSibling.textContent = slider.valueAsNumber.toFixed(2));
  slider.addEventListener("input", show);
  show();
}
