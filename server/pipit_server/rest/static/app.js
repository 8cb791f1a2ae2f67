// The tabs, and keeping up with the server.

import { apiKey, probe } from "./api.js";
import { chat } from "./chat.js";
import { classify } from "./classify.js";
import { find, say } from "./dom.js";
import { refreshGauges } from "./gauges.js";
import { generate } from "./generate.js";
import { rank } from "./rank.js";
import { chosenModel, offerModels, onModelChange } from "./settings.js";
import { tokenize } from "./tokenize.js";

const POLL_MS = 1000;

// Each has its `form`, says which models it `takes`, and may `use` the chosen one at once.
const tasks = [generate, chat, tokenize, classify, rank];
const tabOf = (task) => find(`#tab-${task.form.id}`);
const currentTask = () => tasks.find((task) => location.hash === `#/${task.form.id}`) ?? generate;
let models = [];
let trouble = "";
let wasLockedOut = false;

function show() {
  const current = currentTask();
  offerModels(current.form.id, models.filter(current.takes));
  for (const task of tasks) {
    const isCurrent = task === current;
    Object.assign(tabOf(task), { ariaSelected: String(isCurrent), tabIndex: isCurrent ? 0 : -1 });
    task.form.hidden = !isCurrent || !chosenModel();
  }
  find("#settings").hidden = !chosenModel();
  find("#sampling").hidden = !current.samples;
  showNotice();
  if (chosenModel()) current.use?.();
}

function showNotice() {
  say(find("#notice"), trouble || (models.length && !chosenModel() ? currentTask().lacking : ""));
}

function open(task) {
  location.hash = `#/${task.form.id}`;
  tabOf(task).focus();
}

async function refreshModels() {
  try {
    const info = await (await probe("info")).json();
    if (wasLockedOut) for (const error of document.querySelectorAll(".error")) say(error);
    wasLockedOut = false;
    trouble = info.models.length ? "" : "No model is loaded yet.";
    find("#build").textContent = `Pipit ${info.version} · ${info.device ?? "loading"} ·`;
    if (JSON.stringify(info.models) !== JSON.stringify(models)) {
      models = info.models;
      show();
    }
  } catch (failure) {
    wasLockedOut = failure.status === 401;
    trouble = failure.message;
  }
  find("#key").ariaInvalid = String(wasLockedOut && Boolean(apiKey()));
  showNotice();
}

async function poll() {
  if (!document.hidden) await Promise.all([refreshModels(), refreshGauges()]);
  setTimeout(poll, POLL_MS);
}

for (const [at, task] of tasks.entries()) {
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
  const isShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  if (isShortcut && !event.defaultPrevented && chosenModel()) currentTask().form.requestSubmit();
});
onModelChange(() => currentTask().use?.());
find("#access").addEventListener("submit", (event) => {
  event.preventDefault();
  refreshModels();
});

show();
poll();
