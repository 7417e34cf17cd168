// Writing to an agent: drafts that outlive a reload, Ctrl+Enter, and files that are dropped or pasted.
"use strict";

const draftKey = (field) => `draft ${document.querySelector(".who strong").textContent} ${field.dataset.draft}`;

function restoreDrafts() {
  for (const field of document.querySelectorAll("[data-draft]")) field.value ||= sessionStorage.getItem(draftKey(field)) ?? "";
}

function forgetDrafts(form) {
  for (const field of form.querySelectorAll("[data-draft]")) sessionStorage.removeItem(draftKey(field));
}

function attach(event, files) {
  const picker = event.target.closest?.("form")?.querySelector("[type=file]");
  if (!picker || !files.length) return;
  event.preventDefault();
  const all = new DataTransfer();
  for (const file of [...picker.files, ...files]) all.items.add(file);
  picker.files = all.files;
}

document.addEventListener("DOMContentLoaded", restoreDrafts);
document.addEventListener("input", ({ target }) => target.dataset.draft && sessionStorage.setItem(draftKey(target), target.value));
document.addEventListener("submit", ({ target }) => target.getAttribute("action") === "/sign-out" && sessionStorage.clear());
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => attach(event, event.dataTransfer.files));
// Cells that are copied from a spreadsheet come with a picture of themselves.
document.addEventListener("paste", (event) => event.clipboardData.getData("text") || attach(event, event.clipboardData.files));

document.addEventListener("keydown", ({ key, ctrlKey, metaKey, target }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) target.form?.querySelector("[data-sends]")?.click();
});
