// @ts-check
// Keeps each element with `data-live` fresh. Forms lie outside them, so typing is never disturbed.

/** @returns {Promise<void>} */
async function refresh() {
  const response = await fetch(location.href, { redirect: "error", headers: { "x-refresh": "1" } });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const shown of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(shown.id);
    if (fresh && !fresh.isEqualNode(shown) && !shown.contains(document.activeElement)) shown.replaceWith(fresh);
  }
  // Other actions are offered once the state has changed.
  const [shown, fresh] = [document, page].map((root) => root.getElementById("actions"));
  if (shown && fresh && shown.dataset.state !== fresh.dataset.state && !shown.querySelector("details[open]")) {
    shown.replaceWith(fresh);
  }
}

/** @returns {Promise<void>} */
async function keepFresh() {
  const isFresh = document.hidden || (await refresh().then(() => true, () => false));
  document.getElementById("stale")?.toggleAttribute("hidden", isFresh);
  setTimeout(keepFresh, 1500);
}

if (document.querySelector("[data-live]")) setTimeout(keepFresh, 1500);
