// Keeps a session's page up to date. Every piece of markup comes from the server's templates.
"use strict";

const PAUSES = { running: 1000, waiting: 2000 };
const USUAL_PAUSE = 5000;
const served = new WeakMap(); // Each row's markup as it arrived, before anyone unfolded it.

function remember(root) {
  for (const row of root.querySelectorAll("[data-live] > *")) served.set(row, row.outerHTML);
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
  if (!response.ok) throw new Error(`${response.status}`);
  return response.text();
}

async function update() {
  const state = document.getElementById("state").dataset;
  if ((await get(state.url)) === state.version) return;
  const page = new DOMParser().parseFromString(await get(location.href), "text/html");
  const following = scrollers().filter(isAtEnd);
  remember(page);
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

remember(document);
addEventListener("hashchange", () => location.hash === "#end" && scrollers().forEach(toEnd));
if (location.hash === "#end") scrollers().forEach(toEnd);
setTimeout(watch, 1000);
