// Pages work without this script. It keeps them current, loads their slow parts, and shows a form's error in place.
"use strict";

const PAUSE_MS = 1000, RETRY_MS = 5000, COUNT_MS = 15000, COPIED_MS = 3000;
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

function offerSorting() {
  for (const heading of document.querySelectorAll("table[data-sorts] th:not(:has(button))")) {
    heading.replaceChildren(Object.assign(document.createElement("button"), { type: "button", textContent: heading.textContent }));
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
  if (part.querySelector("details")?.open) fresh.querySelector("details")?.setAttribute("open", "");
  part.replaceWith(fresh);
  if (hadFocus) (fresh.querySelector("summary, a, button") ?? fresh).focus({ preventScroll: true });
}

function update(page) {
  for (const fresh of page.querySelectorAll("[data-live]")) {
    const part = document.getElementById(fresh.id);
    // One inside another has come with that, unless that is being edited.
    if (part && part !== fresh) replace(part, fresh);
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
  offerSorting();
  loadParts();
  restoreDrafts();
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
    await sleep(page ? (page.querySelector("main").dataset.pauseMs ?? PAUSE_MS) : RETRY_MS);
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

// The server names a field as the form sends it, and the reader knows it by its label.
function inPlainWords(text, form) {
  return text.replace(/(^|; )([\w.-]+)(: | (?=is |must ))/g, (whole, before, name, after) => {
    const [field] = [name.replace(/^fields\./, "field:"), name.split(".").pop()].flatMap((each) => [...form.querySelectorAll(`[name="${each}"]`)]);
    const label = field?.closest("fieldset")?.firstElementChild ?? field?.closest("label")?.firstChild;
    if (!label) return whole;
    field.ariaInvalid = "true";
    return `${before}${label.textContent.trim()}${after}`;
  });
}

function complain(form, text, goOn) {
  const note = Object.assign(document.createElement("p"), { className: "note bad problem", role: "alert" });
  note.append(inPlainWords(text, form), ...(goOn ? [" ", goOn] : []));
  form.append(note);
  form.querySelector("[aria-invalid]")?.focus();
  note.scrollIntoView({ block: "nearest" });
}

async function saveFile(reply) {
  const name = decodeURIComponent(/filename\*?=(?:UTF-8'')?"?([^";]+)/i.exec(reply.headers.get("Content-Disposition"))[1]);
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(await reply.blob()), download: name }).click();
}

// A form that is done is emptied, so that a second Enter has nothing to send.
function startAfresh(form, page) {
  const fresh = [...page.forms].find((each) => each.getAttribute("action") === form.getAttribute("action"));
  if (!form.elements.once || !fresh) return;
  form.reset();
  form.elements.once.value = fresh.elements.once.value;
}

function reveal(part) {
  part?.focus();
  part?.scrollIntoView({ block: "center" });
}

async function send(form, button) {
  const isPreview = button?.hasAttribute("data-preview");
  if (form.ariaBusy === "true") return;
  if (!isPreview) form.ariaBusy = "true";
  const fields = new FormData(form, button), hasFiles = !isPreview && form.querySelector("[type=file]")?.files.length;
  const body = hasFiles ? fields : new URLSearchParams([...fields].filter(([, value]) => typeof value === "string"));
  form.querySelector(".problem")?.remove();
  for (const field of form.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
  try {
    const reply = await fetch(button?.getAttribute("formaction") ?? form.getAttribute("action"), { method: "POST", body });
    if (reply.redirected) {
      noteSent(form);
      return location.assign(reply.url);
    }
    const page = reply.headers.has("Content-Disposition") ? await saveFile(reply) : await parse(reply);
    if (!reply.ok) {
      const text = page.querySelector("[data-problem]")?.textContent ?? "The broker failed. Its log has the details.";
      complain(form, text, confirmation(page, button));
    } else if (page) {
      if (!button?.hasAttribute("formaction")) startAfresh(form, page);
      update(page);
      reveal([...document.querySelectorAll("[data-reveal]")].pop());
    }
  } catch {
    complain(form, "The broker does not answer. What you typed is kept; check whether it went through, and try again.");
  }
  form.ariaBusy = "false";
}

// The button that sends the form again, confirmed, and with the choice that the first button made.
function confirmation(page, pressed) {
  const goOn = page.querySelector("[data-go-on]");
  if (!goOn || !pressed?.name) return goOn;
  const both = new DocumentFragment();
  both.append(Object.assign(document.createElement("input"), { type: "hidden", name: pressed.name, value: pressed.value }), goOn);
  return both;
}

// With `data-source`, it is the text as it was written, and not as it is shown.
async function copy(button) {
  const { copy: id, source } = button.dataset, shown = id ? document.getElementById(id) : button.nextElementSibling;
  // Browsers have a clipboard API only over TLS and on loopback.
  if (navigator.clipboard) {
    const text = source ? fetch(source).then((reply) => (reply.ok ? reply.text() : shown.innerText)) : Promise.resolve(shown.textContent);
    await navigator.clipboard.write([new ClipboardItem({ "text/plain": text.then((all) => new Blob([all], { type: "text/plain" })) })]);
  } else {
    getSelection().selectAllChildren(shown);
    document.execCommand("copy");
  }
  const label = (button.dataset.label ??= button.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = label), COPIED_MS);
}

function numberLines(text) {
  const numbers = text.closest(".editor").querySelector(".gutter > div"), count = text.value.split("\n").length;
  if (Number(numbers.dataset.count) !== count) numbers.textContent = Array.from({ length: count }, (_, n) => n + 1).join("\n");
  numbers.dataset.count = count;
  numbers.scrollTop = text.scrollTop;
}

function sortKey(cell) {
  const exact = cell.dataset.sort ?? cell.querySelector("time")?.dateTime, text = exact ?? cell.textContent.trim();
  if (!cell.classList.contains("figure") && cell.dataset.sort === undefined) return text;
  const number = parseFloat(text.replace("\u2212", "-").replace(/[$,<>]/g, ""));
  const unit = { k: 1e3, M: 1e6, B: 1e9, ms: 1e-3, min: 60, h: 3600, d: 86400 }[/\d ?([a-zA-Z]+)$/.exec(text)?.[1]] ?? 1;
  return Number.isNaN(number) ? -Infinity : number * unit;
}

function sortBy(heading) {
  const isUp = heading.ariaSort ? heading.ariaSort === "descending" : !heading.classList.contains("figure");
  for (const each of heading.parentElement.cells) each.ariaSort = null;
  heading.ariaSort = isUp ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.querySelectorAll("tr:not(.rest)")].map((row) => [sortKey(row.cells[heading.cellIndex]), row]);
  rows.sort(([a], [b]) => (isUp ? 1 : -1) * (typeof a === "number" ? a - b || 0 : a.localeCompare(b, "en", { numeric: true })));
  body.prepend(...rows.map(([, row]) => row));
}

async function offerTimeZone() {
  const tz = Intl.DateTimeFormat().resolvedOptions().timeZone;
  if (!("noTimeZone" in document.body.dataset) || tz === "UTC" || sessionStorage.offeredTimeZone) return;
  sessionStorage.offeredTimeZone = tz;
  const body = new URLSearchParams({ tz, csrf: document.querySelector("[name=csrf]").value });
  if ((await fetch("/time-zone", { method: "POST", body })).ok) location.reload();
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
  if ("copy" in target.dataset) copy(target);
  if (target.matches("th > button")) sortBy(target.parentElement);
  for (const menu of document.querySelectorAll(".menu[open]")) if (!menu.contains(target)) menu.open = false;
});

document.addEventListener("keydown", ({ key }) => {
  const menu = key === "Escape" && document.querySelector(".menu[open]");
  if (menu) Object.assign(menu, { open: false }).querySelector("summary").focus();
});

document.addEventListener("input", ({ target }) => {
  // A confirmation or a review is of what the form held then.
  target.form?.querySelector(".problem:has([data-go-on])")?.remove();
  if (!target.closest(".editor")) return;
  numberLines(target);
  const review = target.form.querySelector("[data-outdated-by-edits]");
  review.replaceChildren();
  served.set(review, "");
});

document.addEventListener("scroll", ({ target }) => target.matches?.(".editor textarea") && numberLines(target), true);

document.addEventListener("toggle", loadParts, true);

// A page that the Back button restores has forms that were left busy.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

document.addEventListener("DOMContentLoaded", () => {
  remember();
  labelCells();
  offerSorting();
  loadParts();
  offerTimeZone();
  document.querySelector("[data-start]")?.scrollIntoView();
  follow(document.querySelector("main").dataset.follow);
  if (document.getElementById("waiting")) countApprovals();
});
