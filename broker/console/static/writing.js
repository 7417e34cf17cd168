// Writing to an agent: drafts that outlive a reload, Ctrl+Enter, and files that are dropped or pasted.
"use strict";

const draftKey = (field) => `draft ${document.querySelector(".who strong").textContent} ${field.dataset.draft}`;

function restoreDrafts() {
  for (const field of document.querySelectorAll("[data-draft]")) field.value ||= sessionStorage.getItem(draftKey(field)) ?? "";
}

// The answer is a new page, on which a writer at a keyboard goes on where they were.
function noteSent(form) {
  for (const field of form.querySelectorAll("[data-draft]")) sessionStorage.removeItem(draftKey(field));
  if (form.querySelector("[data-sends]") && matchMedia("(pointer: fine)").matches) sessionStorage.isWriting = "yes";
}

function goOnWriting() {
  restoreDrafts();
  if (sessionStorage.isWriting) document.querySelector("form:has([data-sends]) textarea")?.focus({ preventScroll: true });
  sessionStorage.removeItem("isWriting");
}

// A picker forgets its files whenever more are chosen.
const attached = new WeakMap();

function setFiles(picker, files) {
  const all = new DataTransfer(), list = picker.closest(".attach");
  for (const file of files) all.items.add(file);
  picker.files = all.files;
  attached.set(picker, files);
  list.replaceChildren(list.firstElementChild, ...files.map((file) => {
    const chip = Object.assign(document.createElement("button"), { type: "button", textContent: `${file.name} ×`, ariaLabel: `Remove ${file.name}` });
    chip.addEventListener("click", () => setFiles(picker, files.filter((other) => other !== file)));
    return chip;
  }));
  if (document.activeElement === document.body) picker.focus();
}

// Anywhere on the page will do: a browser would leave it to show a file that missed the form.
function attach(event, files) {
  const picker = document.querySelector(".attach [type=file]");
  if (!picker || !files.length) return;
  event.preventDefault();
  setFiles(picker, [...(attached.get(picker) ?? []), ...files]);
}

// Files cannot be kept across a page load, so the new form is fetched and filled in from the old one.
async function switchPlaybook(address) {
  const fresh = (await fetch(address).then(parse).catch(() => null))?.querySelector("main:has([data-playbooks])");
  if (!fresh) return location.assign(address);
  const before = document.querySelector("main form");
  document.querySelector("main").replaceChildren(...fresh.childNodes);
  history.replaceState(null, "", address);
  const form = document.querySelector("main form");
  for (const { name, type, value } of before.elements) {
    if (name && name !== "kind" && value && !["hidden", "file"].includes(type) && form.elements[name]) form.elements[name].value = value;
  }
  form.querySelector("details").open = before.querySelector("details").open;
  setFiles(form.elements.files, [...before.elements.files.files]);
  restoreDrafts();
  document.querySelector("[data-playbooks] [aria-current]").focus();
  send(form, form.querySelector("[data-preview]"));
}

document.addEventListener("DOMContentLoaded", goOnWriting);
document.addEventListener("click", (event) => {
  if (!event.target.matches("[data-playbooks] a") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  switchPlaybook(event.target.href);
});
document.addEventListener("change", (event) => event.target.matches(".attach [type=file]") && attach(event, event.target.files));
document.addEventListener("input", ({ target }) => target.dataset.draft && sessionStorage.setItem(draftKey(target), target.value));
document.addEventListener("submit", ({ target }) => target.getAttribute("action") === "/sign-out" && sessionStorage.clear());
// Closing the picker with nothing chosen can empty it.
document.addEventListener("change", ({ target }) => attached.has(target) && !target.files.length && setFiles(target, attached.get(target)));
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => attach(event, event.dataTransfer.files));
// Cells that are copied from a spreadsheet come with a picture of themselves.
document.addEventListener("paste", (event) => event.clipboardData.getData("text") || attach(event, event.clipboardData.files));

document.addEventListener("keydown", ({ key, ctrlKey, metaKey, target }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) target.form?.querySelector("[data-sends]")?.click();
});
