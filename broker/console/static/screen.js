// Shows a task's screen, and sends it the input of the person who has control.
"use strict";

{
  const IDLE_MS = 2000, MAX_EVENTS = 100, MAX_TEXT_CHARS = 2000, MAX_PASTED_CHARS = 10000, PIXELS_PER_NOTCH = 100;
  const BUTTONS = ["left", "middle", "right"];
  const NAMED_KEYS = /^(Enter|Tab|Backspace|Delete|Escape|Home|End|Page(Up|Down)|Arrow\w+|F\d+)$/;
  const pause = (ms) => new Promise((done) => setTimeout(done, ms));
  const pageOf = async (reply) => new DOMParser().parseFromString(await reply.text(), "text/html");
  const problemOf = async (reply) => (await pageOf(reply)).querySelector("[data-problem]")?.textContent ?? "The broker failed.";

  class Viewer {
    constructor(part) {
      Object.assign(this, { part, path: part.dataset.screen, canvas: part.querySelector("canvas"), queue: [], frame: "" });
      if (part.querySelector(".screen-controls")) this.listen();
      this.follow();
    }

    get state() { return this.part.querySelector(".screen-state"); }
    get hasControl() { return this.state.dataset.turn === "yours"; }

    complain(text) {
      Object.assign(this.part.querySelector(".screen-problem"), { textContent: text, hidden: !text });
    }

    // What the person types next was meant to follow what is lost, so a password could land in the field before its own.
    interrupt(text) {
      this.queue = [];
      this.complain(text);
      this.part.querySelector(".screen-problem").focus();
    }

    // These requests also tell the broker that whoever has control is still there.
    async follow() {
      while (this.part.isConnected) {
        if (document.hidden && !this.hasControl) { await pause(IDLE_MS); continue; }
        try {
          const reply = await fetch(`${this.path}/frame?after=${this.frame}`);
          if (reply.redirected) return location.reload();
          if (!reply.ok) {
            this.blank();
            this.complain(await problemOf(reply));
            if (reply.status < 500) return;
            this.isOffline = true;
          } else await this.show(reply);
        } catch {
          this.complain("The broker does not answer. Trying again.");
          this.isOffline = true;
        }
        if (this.isOffline || this.state.dataset.turn === "closed") await pause(IDLE_MS);
      }
    }

    async show(reply) {
      if (this.isOffline) this.complain("");
      this.isOffline = false;
      if (reply.headers.get("Screen-State") !== this.state.dataset.version) await this.refreshState();
      if (["closed", "theirs"].includes(this.state.dataset.turn)) return this.blank();
      if (reply.status !== 200) return;
      const picture = await createImageBitmap(await reply.blob()), isFirst = this.canvas.hidden;
      Object.assign(this.canvas, { width: picture.width, height: picture.height, hidden: false });
      this.canvas.getContext("2d").drawImage(picture, 0, 0);
      picture.close();
      this.frame = reply.headers.get("Screen-Frame");
      const takesInput = this.hasControl && this.part.querySelector(".screen-controls");
      Object.assign(this.canvas, takesInput ? { role: "application", tabIndex: 0 } : { role: "img", tabIndex: -1 });
      if (takesInput) this.canvas.setAttribute("aria-describedby", "screen-help");
      if (takesInput && isFirst) this.canvas.focus({ preventScroll: true });
    }

    blank() {
      this.canvas.hidden = true;
      this.frame = "";
    }

    async refreshState() {
      const page = await fetch(this.path, { headers: { "Broker-Refresh": "1" } }).then(pageOf);
      const hadFocus = this.state.contains(document.activeElement), fresh = page.querySelector(".screen-state");
      if (!fresh) throw new Error("no state");
      const hadControl = this.hasControl && this.part.querySelector(".screen-controls"), isHandingBack = this.state.querySelector("form[aria-busy=true]");
      this.state.replaceWith(fresh);
      if (hadControl && !this.hasControl && !isHandingBack) this.interrupt("Your control has ended. The task's timeline says why.");
      else if (hadFocus) fresh.querySelector("button")?.focus();
    }

    // One request at a time, so that input arrives in order. What piles up meanwhile is merged.
    async send(event) {
      if (!this.hasControl) return;
      const last = this.queue.at(-1), isLike = last?.do === event.do;
      if (isLike && event.do === "move") Object.assign(last, event);
      else if (isLike && event.do === "type" && (last.text + event.text).length <= MAX_TEXT_CHARS) last.text += event.text;
      else if (isLike && event.do === "scroll" && last.direction === event.direction) last.notches = Math.min(last.notches + event.notches, 50);
      else this.queue.push(event);
      if (this.isSending) return;
      this.isSending = true;
      while (this.queue.length) {
        const input = JSON.stringify({ events: this.queue.splice(0, MAX_EVENTS) });
        const body = new URLSearchParams({ input, csrf: document.querySelector("[name=csrf]").value });
        const reply = await fetch(`${this.path}/input`, { method: "POST", body }).catch(() => null);
        if (!reply?.ok) this.interrupt(reply ? await problemOf(reply) : "The broker does not answer, so your last input may be lost.");
        else if (document.activeElement !== this.part.querySelector(".screen-problem")) this.complain("");
      }
      this.isSending = false;
    }

    paste(text) {
      if (text.length > MAX_PASTED_CHARS) return this.interrupt(`Nothing was pasted. The screen takes ${MAX_PASTED_CHARS.toLocaleString("en")} characters at a time.`);
      const pieces = text.replaceAll("\r\n", "\n").match(new RegExp(`.{1,${MAX_TEXT_CHARS}}`, "gsu")) ?? [];
      for (const piece of pieces) this.send({ do: "type", text: piece });
    }

    pointAt({ clientX, clientY }) {
      const box = this.canvas.getBoundingClientRect(), within = (share, size) => Math.min(Math.max(Math.round(share * size), 0), size - 1);
      return { x: within((clientX - box.left) / box.width, this.canvas.width), y: within((clientY - box.top) / box.height, this.canvas.height) };
    }

    press(event) {
      if (event.key === "Escape" && event.shiftKey) {
        event.preventDefault();
        return this.state.querySelector("button")?.focus();
      }
      const isControl = event.ctrlKey || event.metaKey, isCharacter = [...event.key].length === 1;
      // The person's own browser pastes, from their own clipboard.
      if (isControl && event.key.toLowerCase() === "v") return;
      const isChord = !event.getModifierState("AltGraph") && (isControl || (event.altKey && /^[a-z]$/i.test(event.key)));
      if (isCharacter && !isChord) this.send({ do: "type", text: event.key });
      else if (NAMED_KEYS.test(event.key) || /^[\w=-]$/.test(event.key)) {
        const held = [isControl && "ctrl", event.altKey && "alt", event.shiftKey && "shift"].filter(Boolean);
        this.send({ do: "press", key: [...held, isCharacter ? event.key.toLowerCase() : event.key].join("+") });
      } else return;
      event.preventDefault();
    }

    sendField(field) {
      const { sendsAs } = field.dataset, needsScheme = sendsAs === "open" && !field.value.includes("://");
      const scheme = /^\s*localhost([:/]|$)/i.test(field.value) ? "http" : "https";
      if (field.value) this.send({ do: sendsAs, text: needsScheme ? `${scheme}://${field.value.trim()}` : field.value });
      field.value = "";
    }

    listen() {
      const { canvas, part } = this;
      const on = (target, type, react) => target.addEventListener(type, (event) => this.hasControl && react(event), { passive: false });
      const button = (what, event) => this.send({ do: what, ...this.pointAt(event), button: BUTTONS[event.button] ?? "left" });
      on(canvas, "keydown", (event) => this.press(event));
      on(canvas, "contextmenu", (event) => event.preventDefault());
      on(document, "paste", (event) => document.activeElement === canvas && this.paste(event.clipboardData.getData("text")));
      // A finger pans and zooms the page, which cancels its pointer. One that is lifted without that was a tap.
      on(canvas, "pointerdown", (event) => {
        if (event.pointerType === "touch") return;
        canvas.setPointerCapture(event.pointerId);
        button("down", event);
      });
      on(canvas, "pointerup", (event) => {
        if (event.pointerType === "touch") button("down", event);
        button("up", event);
      });
      on(canvas, "pointermove", (event) => event.pointerType !== "touch" && this.send({ do: "move", ...this.pointAt(event) }));
      let turned = 0;
      on(canvas, "wheel", (event) => {
        event.preventDefault();
        turned += event.deltaY;
        const notches = Math.min(Math.trunc(Math.abs(turned) / PIXELS_PER_NOTCH), 50);
        if (!notches) return;
        this.send({ do: "scroll", ...this.pointAt(event), direction: turned < 0 ? "up" : "down", notches });
        turned = 0;
      });
      on(part, "keydown", ({ key, target }) => key === "Enter" && target.dataset.sendsAs && this.sendField(target));
      on(part, "click", ({ target }) => {
        const { key, scroll, send, unmask } = target.dataset;
        if (key) this.send({ do: "press", key });
        if (scroll) this.send({ do: "scroll", x: canvas.width >> 1, y: canvas.height >> 1, direction: scroll, notches: 4 });
        if (send !== undefined) this.sendField(target.parentElement.querySelector("input"));
        if (target.ariaPressed) target.ariaPressed = String(target.ariaPressed !== "true");
        // Browsers turn off input methods, such as those for Japanese, in a password field.
        if (unmask !== undefined) target.parentElement.querySelector("input").type = target.ariaPressed === "true" ? "text" : "password";
      });
      // Handing back must not overtake what is still on its way.
      on(part, "submit", async (event) => {
        if (!this.isSending) return;
        event.preventDefault();
        event.stopPropagation();
        while (this.isSending) await pause(50);
        event.target.requestSubmit();
      });
    }
  }

  // A task's page gains its screen while it is open.
  const started = new WeakSet();
  const start = () => {
    const part = document.querySelector("[data-screen]");
    if (part && !started.has(part) && started.add(part)) new Viewer(part);
  };
  document.addEventListener("DOMContentLoaded", () => {
    start();
    new MutationObserver(start).observe(document.querySelector("main"), { childList: true, subtree: true });
  });
}
