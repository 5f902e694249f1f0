// Fetches the page again and changes only the nodes that differ, so that scroll, focus and
// open details stay. Filters lie outside the live parts.
"use strict";

const PERIOD = 2000;
const pause = document.getElementById("pause");
const paused = document.getElementById("paused");
const stale = document.getElementById("stale");
let updated = new Date();

function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) {
    old.replaceWith(fresh);
  } else if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (!old.isEqualNode(fresh)) {
    for (const name of old.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    const had = [...old.childNodes];
    const has = [...fresh.childNodes];
    has.forEach((node, index) => (had[index] ? patch(had[index], node) : old.append(node)));
    had.slice(has.length).forEach((node) => node.remove());
  }
}

function show(page) {
  const focused = document.activeElement;
  const link = focused.closest("#content a")?.getAttribute("href");
  const opened = [...document.querySelectorAll("details[id][open]")].map((each) => each.id);
  for (const part of document.querySelectorAll("[data-live]")) {
    patch(part, page.getElementById(part.id));
  }
  if (!document.querySelector("#filters form")) {
    document.getElementById("filters").replaceWith(page.getElementById("filters"));
  }
  document.title = page.title;
  // Rows move. What was open stays so, and the focus follows its link.
  for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
  if (link && !(focused.isConnected && focused.getAttribute("href") === link)) {
    const links = [...document.querySelectorAll("#content a")];
    links.find((other) => other.getAttribute("href") === link)?.focus({ preventScroll: true });
  }
}

async function trouble() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(20000) });
    if (response.status === 401) return "The token has changed. Open the link that was printed.";
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!page.getElementById("content")) return "The web process could not make this page.";
    if (response.status === 503 && page.getElementById("problem")) return "The coordinator is down.";
    if (whyPaused()) return ""; // It began while the page was being fetched.
    show(page);
    updated = new Date();
    return "";
  } catch {
    return "The web process does not answer.";
  }
}

function whyPaused() {
  if (pause.ariaPressed === "true") return "paused";
  return getSelection().isCollapsed ? "" : "paused while text is selected";
}

function showPause() {
  paused.textContent = whyPaused();
  paused.hidden = !paused.textContent;
  document.body.classList.toggle("paused", !paused.hidden);
}

async function refresh() {
  const began = performance.now();
  if (!document.hidden && !whyPaused()) {
    const problem = await trouble();
    const text = problem && `${problem} This is from ${updated.toISOString().slice(11, 19)} UTC.`;
    if (stale.textContent !== text) stale.textContent = text;
    stale.hidden = !problem;
    document.body.classList.toggle("stale", Boolean(problem));
  }
  // A page that is slow to make is asked for less often.
  setTimeout(refresh, Math.min(PERIOD + 4 * (performance.now() - began), 3 * PERIOD));
}

pause.hidden = false;
pause.addEventListener("click", () => {
  pause.ariaPressed = String(pause.ariaPressed === "false");
  showPause();
});
document.addEventListener("selectionchange", showPause);
setTimeout(refresh, PERIOD);
