// Pages work without this script. It keeps them current, loads their slow parts, and shows a form's error in place.
"use strict";

const PAUSE_MS = 1000, RETRY_MS = 5000, COUNT_MS = 15000;
const root = document.documentElement;
const sleep = (ms) => new Promise((done) => setTimeout(done, ms));
const parse = async (reply) => new DOMParser().parseFromString(await reply.text(), "text/html");
// What a page fetches by itself does not count against the reader's rate limit.
const REFRESH = { headers: { "Broker-Refresh": "1" } };
const served = new WeakMap();

if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

// What the server last sent is what is compared, since the reader opens and fills things in.
function remember() {
  for (const part of document.querySelectorAll("[data-live], [data-live-items] > *")) {
    if (!served.has(part)) served.set(part, part.outerHTML);
  }
}

function labelCells() {
  for (const table of document.querySelectorAll("table[data-stacks]")) {
    const headings = table.tHead.rows[0].cells;
    for (const cell of table.querySelectorAll("td")) cell.dataset.label = headings[cell.cellIndex].textContent;
  }
}

function isBeingEdited(part) {
  const fields = [...part.querySelectorAll("input:not([type=hidden]), textarea")];
  return fields.some((field) => field === document.activeElement || field.value !== field.defaultValue);
}

function replace(part, fresh) {
  if (served.get(part) === fresh.outerHTML || isBeingEdited(part)) return;
  served.set(fresh, fresh.outerHTML);
  const hadFocus = part.contains(document.activeElement);
  if (part.querySelector("details[open]")) fresh.querySelector("details")?.setAttribute("open", "");
  part.replaceWith(fresh);
  if (hadFocus) fresh.querySelector("summary, a, button")?.focus({ preventScroll: true });
}

function update(page) {
  for (const fresh of page.querySelectorAll("[data-live]")) {
    const part = document.getElementById(fresh.id);
    if (part) replace(part, fresh);
  }
  for (const fresh of page.querySelectorAll("[data-live-items]")) {
    const list = document.getElementById(fresh.id), items = [...fresh.children];
    for (const old of [...list.children]) if (!items.some((item) => item.id === old.id)) old.remove();
    for (const item of items) {
      const part = document.getElementById(item.id);
      if (part) replace(part, item);
      else list[item.id === "earlier" ? "prepend" : "append"](item);
    }
  }
  remember();
  labelCells();
  loadParts();
}

function loadParts() {
  for (const slot of document.querySelectorAll("[data-load]:not([aria-busy])")) {
    if (!slot.closest("details:not([open])")) load(slot);
  }
}

async function load(slot) {
  slot.setAttribute("aria-busy", "true");
  const page = await fetch(slot.querySelector("a").href, REFRESH).then(parse).catch(() => null);
  const part = page?.querySelector("[data-part], [data-problem]");
  if (part) slot.replaceChildren(part);
  slot.setAttribute("aria-busy", "false");
}

async function whenVisible() {
  while (document.hidden) await new Promise((done) => document.addEventListener("visibilitychange", done, { once: true }));
}

// Resolves to the page, or to null after a failure, which the reader is told of.
async function refetch(address) {
  await whenVisible();
  const reply = await fetch(address, REFRESH).catch(() => null);
  if (reply?.redirected) location.reload();
  document.getElementById("offline").hidden = Boolean(reply?.ok);
  return reply?.ok ? parse(reply) : null;
}

async function follow(address) {
  while (address) {
    const page = await refetch(address);
    if (page) {
      address = page.querySelector("main").dataset.follow;
      update(page);
    }
    await sleep(page ? PAUSE_MS : RETRY_MS);
  }
}

async function countApprovals() {
  const count = () => document.getElementById("waiting").textContent, first = count();
  for (;;) {
    await sleep(COUNT_MS);
    const page = await refetch("/approvals/count");
    if (page) update(page);
    document.getElementById("inbox-changed")?.toggleAttribute("hidden", count() === first);
  }
}

function complain(form, text) {
  form.append(Object.assign(document.createElement("p"), { className: "note bad problem", role: "alert", textContent: text }));
}

async function send(form, button) {
  const isPreview = button?.hasAttribute("data-preview");
  if (form.ariaBusy === "true") return;
  if (!isPreview) form.ariaBusy = "true";
  form.querySelector(".problem")?.remove();
  try {
    const body = new URLSearchParams(new FormData(form, button));
    const reply = await fetch(button?.getAttribute("formaction") ?? form.getAttribute("action"), { method: "POST", body });
    if (reply.redirected) return location.assign(reply.url);
    const page = await parse(reply);
    if (reply.ok) update(page);
    else complain(form, page.querySelector("[data-problem]")?.textContent ?? "The broker failed. Its log has the details.");
  } catch {
    complain(form, "The broker does not answer. What you typed is kept; check whether it went through, and try again.");
  }
  form.ariaBusy = "false";
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post" || "native" in form.dataset) return;
  event.preventDefault();
  if (!form.dataset.confirm || confirm(form.dataset.confirm)) send(form, event.submitter);
});

document.addEventListener("change", ({ target }) => {
  const preview = target.form?.querySelector("[data-preview]");
  if (preview && target.tagName !== "TEXTAREA") send(target.form, preview);
});

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-theme-switch]")) switchTheme();
  for (const menu of document.querySelectorAll(".menu[open]")) if (!menu.contains(target)) menu.open = false;
});

document.addEventListener("keydown", ({ key }) => {
  const menu = key === "Escape" && document.querySelector(".menu[open]");
  if (menu) Object.assign(menu, { open: false }).querySelector("summary").focus();
});

document.addEventListener("toggle", loadParts, true);

// A page that the Back button restores has forms that were left busy.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

document.addEventListener("DOMContentLoaded", () => {
  remember();
  labelCells();
  loadParts();
  follow(document.querySelector("main").dataset.follow);
  if (document.getElementById("waiting")) countApprovals();
});
