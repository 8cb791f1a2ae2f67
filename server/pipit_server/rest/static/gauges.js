// The whole server's throughput, queue and KV use, from its Prometheus metrics.

import { probe } from "./api.js";
import { find } from "./dom.js";

const rates = Array(60).fill(0);
let previous = null;

export async function refreshGauges() {
  let metrics;
  try {
    metrics = await (await probe("metrics")).text();
  } catch {
    previous = null; // the notice says why
    for (const gauge of document.querySelectorAll(".gauges dd")) gauge.textContent = "–";
    return;
  }
  const values = (name) =>
    [...metrics.matchAll(new RegExp(`^pipit_${name}\\{.*\\} (\\S+)`, "gm"))].map((line) => Number(line[1]));
  const total = (name) => values(name).reduce((sum, value) => sum + value, 0);

  const now = { tokens: total("generated_tokens_total"), seconds: performance.now() / 1000 };
  const rate = previous ? Math.max(now.tokens - previous.tokens, 0) / (now.seconds - previous.seconds) : 0;
  previous = now;
  rates.shift();
  rates.push(rate);

  const fullest = 100 * Math.max(0, ...values("kv_cache_usage_ratio"));
  find("#throughput").textContent = rate.toFixed();
  find("#running").textContent = total("requests_running");
  find("#waiting").textContent = total("requests_waiting");
  find("#kv").textContent = `${fullest.toFixed(fullest > 0 && fullest < 10 ? 1 : 0)}%`;
  const highest = Math.max(...rates, 1);
  const points = rates.map((height, at) => `${at},${20 - (20 * height) / highest}`);
  find("#trend polyline").setAttribute("points", points.join(" "));
}
