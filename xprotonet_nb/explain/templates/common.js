"use strict";
const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const query = new URLSearchParams(location.search);

function addElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// `actions` maps space-separated key names to functions, which run while `scope` is the open dialog, or else <main>.
function bindKeys(actions, scope = $("main")) {
  addEventListener("keydown", (event) => {
    const isArrow = event.key.startsWith("Arrow"), name = (isArrow && event.shiftKey ? "shift+" : "") + event.key.toLowerCase();
    const [, action] = Object.entries(actions).find(([names]) => names.split(" ").includes(name)) ?? [];
    const isTyping = event.target.matches("textarea, select, input:not([type=checkbox], [type=range])");
    const isNative = isTyping || (isArrow && event.target.type === "range");
    if (!action || isNative || event.ctrlKey || event.metaKey || event.altKey || scope !== ($("dialog[open]") ?? $("main"))) return;
    event.preventDefault();
    action();
  });
}

function moveFocus(selector, step) {
  const elements = $$(selector);
  elements[elements.findIndex((element) => element.contains(document.activeElement)) + step]?.focus();
}

// Each page keeps its state for as long as its browser tab is open.
const stateKey = `xprotonet page ${location.pathname}`;
const savedState = tryStorage(() => JSON.parse(sessionStorage.getItem(stateKey))) ?? {};

function tryStorage(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

// Save the scroll offsets, the open <details>, the focused link and `getState()` when the reader leaves the page.
function keepState(shouldRestore, getState = () => ({})) {
  const scrollers = [document.scrollingElement, ...$$("[data-scrolls]")], details = $$("details");
  addEventListener("pagehide", () => tryStorage(() => sessionStorage.setItem(stateKey, JSON.stringify({
    ...getState(),
    openDetails: details.map((element) => element.open),
    linkIndex: $$("main a").indexOf(document.activeElement),
    scrollOffsets: scrollers.map((element) => element.scrollTop),
  }))));
  if (!shouldRestore || !savedState.scrollOffsets) return;
  details.forEach((element, index) => (element.open = savedState.openDetails[index]));
  scrollers.forEach((element, index) => (element.scrollTop = savedState.scrollOffsets[index]));
  $$("main a")[savedState.linkIndex]?.focus({ preventScroll: true });
}

// Firefox gives each file its own localStorage, so the pages share that of a frame. `onUpdate` gets all its items.
// The returned function sets items, and removes those whose value is null.
function openSharedStorage(onUpdate, getItems = () => ({})) {
  const setItems = (items = getItems()) => frame.contentWindow.postMessage(items, "*");
  const frame = addElement(document.body, "iframe", { src: "assets/storage.html", hidden: true, onload: () => setItems() });
  addEventListener("pageshow", ({ persisted }) => persisted && setItems());
  addEventListener("message", ({ source, data }) => source === frame.contentWindow && onUpdate(data));
  return setItems;
}
