// The tabs, and keeping up with the server.

import { apiKey, probe } from "./api.js";
import { chat } from "./chat.js";
import { classify } from "./classify.js";
import { copyAsCurl } from "./curl.js";
import { alarm, find, say } from "./dom.js";
import { refreshGauges } from "./gauges.js";
import { generate } from "./generate.js";
import { rank } from "./rank.js";
import { chosenModel, offerModels } from "./settings.js";
import { tokenize } from "./tokenize.js";

const POLL_MS = 1000;

// Each has its `form`, says which models it `takes`, and can `run`, `stop` and give its `request`.
// It may `use` a newly chosen model, or `takeFiles`.
const tasks = [generate, chat, tokenize, classify, rank];
const tabOf = (task) => find(`#tab-${task.form.id}`);
const modelsInUse = new Map(); // each task's name and version of one
let models = [];
let trouble = "";
let firstTask = null; // for an address that names no tab
const currentTask = () => tasks.find((task) => location.hash === `#/${task.form.id}`) ?? firstTask ?? generate;

function show() {
  firstTask ??= [generate, classify, rank].find((task) => models.some(task.takes));
  const current = currentTask();
  offerModels(current.form.id, models.filter(current.takes));
  for (const task of tasks) {
    const isCurrent = task === current;
    Object.assign(tabOf(task), { ariaSelected: String(isCurrent), tabIndex: isCurrent ? 0 : -1 });
    task.form.hidden = !isCurrent || !chosenModel();
  }
  find("#settings").hidden = !chosenModel();
  find("#sampling").hidden = !current.samples;
  say(find("#notice"), trouble || (models.length && !chosenModel() ? current.lacking : ""));
  const inUse = chosenModel() && `${chosenModel().name} ${chosenModel().version}`;
  if (!inUse || modelsInUse.get(current) === inUse) return;
  modelsInUse.set(current, inUse);
  current.use?.();
}

function open(task) {
  location.hash = `#/${task.form.id}`;
  tabOf(task).focus();
}

/** The server is ready, so what the tabs say about an outage or a key is out of date. */
function withdrawPassingErrors() {
  for (const task of tasks) {
    const error = find(".error.passing:not([hidden])", task.form);
    if (!error) continue;
    say(error);
    find(".summary", task.form).textContent = "The last request failed, but the server answers now. Try again.";
    if (task === tokenize) modelsInUse.delete(task); // it has no button to try again with
  }
}

async function refreshModels() {
  let isLockedOut = false;
  try {
    const info = await (await probe("info")).json();
    find("#build").textContent = `Pipit ${info.version} · ${info.device ?? "loading"} ·`;
    // A server that is starting has no device or models yet. The old ones keep their forms on screen.
    if (info.device) models = info.models;
    await probe("ready");
    withdrawPassingErrors();
    trouble = "";
  } catch (failure) {
    isLockedOut = failure.status === 401;
    trouble = failure.type === "unavailable" ? `Not ready: ${failure.message}.` : failure.message;
  }
  find("#key").ariaInvalid = String(isLockedOut && Boolean(apiKey()));
  show();
}

async function poll() {
  if (!document.hidden) await Promise.all([refreshModels(), refreshGauges()]);
  setTimeout(poll, POLL_MS);
}

for (const [at, task] of tasks.entries()) {
  task.form.addEventListener("submit", task.run);
  task.form.elements.curl.addEventListener("click", () => copyAsCurl(...task.request()));
  tabOf(task).addEventListener("click", () => open(task));
  tabOf(task).addEventListener("keydown", (event) => {
    const to = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: -1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    open(tasks.at(to % tasks.length));
  });
}
addEventListener("hashchange", show);
addEventListener("keydown", (event) => {
  // An Esc that closed the dialog repeats if it is held a little long.
  if (event.defaultPrevented || event.repeat || event.isComposing || find("dialog[open]") || !chosenModel()) return;
  if (event.key === "Escape") currentTask().stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) currentTask().form.requestSubmit();
});

// On the whole page, because a file that missed its target would replace the page.
const holdsFiles = (event) => event.dataTransfer.types.includes("Files");
addEventListener("dragover", (event) => {
  if (!holdsFiles(event)) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  if (!holdsFiles(event)) return;
  event.preventDefault();
  document.body.classList.remove("dragging");
  const { form, takeFiles } = currentTask();
  if (!takeFiles) alarm(find(".error", form), "This tab reads text, not files. Pictures and tables go in Classify.");
  else if (chosenModel()) takeFiles(event.dataTransfer.files);
});
find("#settings").addEventListener("change", show);
find("#access").addEventListener("submit", refreshModels);

show();
poll();
