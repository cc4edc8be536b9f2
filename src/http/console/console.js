// @ts-check
// Reloads the page in the background, and replaces each element that has `data-live` with its new version. Forms are
// outside those elements, so a refresh never discards what the operator is typing.

const REFRESH_INTERVAL_MS = 1500;

/** @returns {Promise<void>} */
async function refresh() {
  // A redirect means that the session has ended, so it is an error. `x-refresh` tells the server to skip slow queries.
  const response = await fetch(location.href, { redirect: "error", headers: { "x-refresh": "1" } });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const shown of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(shown.id);
    const hasFocus = shown.contains(document.activeElement);
    if (fresh && !fresh.isEqualNode(shown) && !hasFocus) shown.replaceWith(fresh);
  }
  refreshActions(page);
}

/**
 * Replaces the forms if the state that they act on has changed, unless the operator has one of them open.
 * @param {Document} page
 */
function refreshActions(page) {
  const shown = document.getElementById("actions");
  const fresh = page.getElementById("actions");
  if (!shown || !fresh || shown.querySelector("details[open]")) return;
  if (shown.dataset.state !== fresh.dataset.state) shown.replaceWith(fresh);
}

/**
 * Refreshes the page for as long as it is open, and shows a notice while that fails.
 * @returns {Promise<void>}
 */
async function keepRefreshing() {
  let hasFailed = false;
  try {
    if (!document.hidden) await refresh();
  } catch {
    hasFailed = true;
  }
  document.getElementById("stale")?.toggleAttribute("hidden", !hasFailed);
  setTimeout(keepRefreshing, REFRESH_INTERVAL_MS);
}

if (document.querySelector("[data-live]")) setTimeout(keepRefreshing, REFRESH_INTERVAL_MS);
