// Keeps a session's page up to date, and opens it at the right place. Every piece of markup comes
// from the server's templates.
"use strict";

const PAUSES = { running: 1000, waiting: 2000 };
const USUAL_PAUSE = 5000;
const UNITS = [["d", 86400], ["h", 3600], ["min", 60]];
const startedAt = new WeakMap(); // By this machine's clock, which may differ from the server's.
const served = new WeakMap(); // Each row's markup as it arrived, before anyone unfolded it.

function remember(root) {
  for (const row of root.querySelectorAll("[data-live] > *")) served.set(row, row.outerHTML);
  for (const clock of root.querySelectorAll("[data-elapsed]")) {
    startedAt.set(clock, Date.now() - 1000 * clock.dataset.elapsed);
  }
}

// In the form of the server's durations.
function tick() {
  for (const clock of document.querySelectorAll("[data-elapsed]")) {
    const seconds = (Date.now() - startedAt.get(clock)) / 1000;
    const [unit, size] = UNITS.find(([, size]) => seconds >= size) ?? ["s", 1];
    clock.textContent = `${Number((seconds / size).toFixed(size > 1 ? 1 : 0))} ${unit}`;
  }
}

// Rows that have not changed stay in place, and so keep their folds, focus and selection.
function merge(region, fresh) {
  const old = new Map([...region.children].map((row) => [served.get(row), row]));
  const rows = [...fresh.children].map((row) => {
    const same = old.get(served.get(row));
    old.delete(served.get(row));
    return same ?? row;
  });
  const kept = new Set(rows);
  for (const row of [...region.children]) if (!kept.has(row)) row.remove();
  let next = region.firstElementChild;
  for (const row of rows) {
    if (row === next) next = next.nextElementSibling;
    else region.insertBefore(row, next);
  }
}

const scrollers = () => [document.scrollingElement, document.getElementById("timeline")];
const isAtEnd = (box) => box.scrollTop > 0 && box.scrollHeight - box.scrollTop - box.clientHeight < 40;
const toEnd = (box) => { box.scrollTop = box.scrollHeight; };

async function get(url) {
  const response = await fetch(url);
  if (response.status === 401) dispatchEvent(new Event("signed-out"));
  if (!response.ok) throw new Error(`${response.status}`);
  return response.text();
}

async function update() {
  const state = document.getElementById("state").dataset;
  if ((await get(state.url)) === state.version) return;
  const page = new DOMParser().parseFromString(await get(location.href), "text/html");
  const following = scrollers().filter(isAtEnd);
  remember(page);
  // A subagent's messages are part of the row that called it, which changes with each new one.
  for (const fold of document.querySelectorAll("details[id]")) {
    page.getElementById(fold.id)?.toggleAttribute("open", fold.open);
  }
  for (const region of document.querySelectorAll("[data-live]")) {
    merge(region, page.getElementById(region.id));
  }
  following.forEach(toEnd);
}

async function watch() {
  const began = performance.now();
  if (!document.hidden) {
    const failed = await update().then(() => false, () => true);
    document.getElementById("stale").hidden = !failed;
  }
  // A large session takes longer to read, so it is asked for less often.
  const pause = PAUSES[document.getElementById("state").dataset.status] ?? USUAL_PAUSE;
  setTimeout(watch, Math.max(pause, 3 * (performance.now() - began)));
}

function reveal() {
  if (location.hash === "#end") return scrollers().forEach(toEnd);
  const position = Number(/^#message-(\d+)$/.exec(location.hash)?.[1]);
  const target = document.getElementById(location.hash.slice(1));
  const address = new URL(location.href);
  if (position && !target && !address.searchParams.has("from")) {
    const perPage = document.getElementById("messages").dataset.perPage;
    address.searchParams.set("from", position - ((position - 1) % perPage));
    return location.replace(address);
  }
  const match = location.hash ? null : document.querySelector(".best") ?? document.querySelector(".match");
  const shown = position ? target : match;
  for (let fold = shown?.closest("details"); fold; fold = fold.parentElement.closest("details")) {
    fold.open = true;
  }
  const mark = shown?.querySelector("mark");
  (mark ?? shown)?.scrollIntoView({ block: mark ? "center" : "start" });
}

remember(document);
addEventListener("hashchange", reveal);
reveal();
setInterval(tick, 1000);
setTimeout(watch, 1000);
