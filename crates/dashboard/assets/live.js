// Keeps a page current. It changes only the nodes that differ, so scroll, focus and typing survive.
"use strict";

const PAUSE_MS = 1500;
const ANSWER_WITHIN_MS = 8000;

function isAlike(old, fresh) {
  return old.nodeName === fresh.nodeName && old.id === fresh.id;
}

function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map((child) => child.id));
  for (const child of [...old.children]) if (child.id && !ids.has(child.id)) child.remove();
  let next = old.firstChild;
  for (const child of wanted) {
    // Moving an element would take its focus, so what stands before it goes instead.
    const kept = child.id && [...old.children].find((element) => element.id === child.id);
    while (kept && next && next !== kept && !next.id) {
      const gone = next;
      next = next.nextSibling;
      gone.remove();
    }
    if (next && isAlike(next, child)) {
      morph(next, child);
      next = next.nextSibling;
    } else {
      if (kept) kept.remove();
      old.insertBefore(child, next);
    }
  }
  while (next) {
    const gone = next;
    next = next.nextSibling;
    gone.remove();
  }
}

// Gives what to tell the reader, if anything.
async function refresh() {
  const options = { headers: { "Berth-Live": "1" }, signal: AbortSignal.timeout(ANSWER_WITHIN_MS) };
  const answer = await fetch(location.href, options);
  if (answer.status === 204) return "";
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  const fresh = page.querySelector("main[data-live]");
  if (!fresh) return `This page is no longer being updated: ${page.querySelector("main [role=alert]").textContent}`;
  morph(document.querySelector("main"), fresh);
  return "";
}

async function follow() {
  const banner = document.getElementById("connection");
  for (;;) {
    await new Promise((wake) => setTimeout(wake, PAUSE_MS));
    if (document.hidden) continue;
    const trouble = await refresh().catch(() => "The connection has dropped, so this page may be out of date. Trying again…");
    if (banner.textContent !== trouble) banner.textContent = trouble;
  }
}

if (document.querySelector("main[data-live]")) follow();
