// Draws what the server says of this browser's jobs, and puts each message beside its control.
(() => {
  const RETRY_MS = 2000;
  // The server holds a request for ten seconds. Silence beyond that is a lost connection.
  const SILENCE_MS = 15000;
  const PLAN_MS = 60000;
  const LOST = "The connection is lost, so this page cannot tell if the job goes on. It keeps trying.";
  const COPY = ' <button type="button" class="chip copy-link">Copy the link</button>';
  const GONE = "The app restarted and ended the job. Start it again: finished work may be kept.";

  // A link that is opened, and not reloaded, asks for a new job whatever else is under way.
  const reloaded = performance.getEntriesByType("navigation")[0]?.type === "reload";
  const linked = location.search.includes("repo_id");
  const visitor =
    keptKey("localStorage", "bitkilnVisitor", 16) +
    keptKey("sessionStorage", "bitkilnWindow", 4, linked && !reloaded);
  const tabs = {};
  let state = null;
  let lost = false;
  let request = null;
  let drawing = false;

  function keptKey(storage, name, length, anew = false) {
    const bytes = crypto.getRandomValues(new Uint8Array(length));
    const fresh = Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
    try {
      if (anew || !window[storage][name]) window[storage][name] = fresh;
      return window[storage][name];
    } catch {
      return fresh;
    }
  }

  function tab(name) {
    return (tabs[name] ??= { asked: 0, shown: 0, sent: {}, working: swapWorking(name, false) && reloaded });
  }

  // Gradio reloads the page when the app comes back, so this has to last through one reload.
  function swapWorking(name, working) {
    try {
      const before = sessionStorage[`bitkiln ${name}`] === "true";
      sessionStorage[`bitkiln ${name}`] = working;
      return before;
    } catch {
      return false;
    }
  }

  function post(fields, signal) {
    const root = (window.gradio_config?.root ?? "").replace(/\/$/, "");
    const body = JSON.stringify({ visitor, ...fields });
    return fetch(`${root}/bitkiln/jobs`, { method: "POST", body, signal });
  }

  function refresh(fields) {
    return post(fields).then(async (reply) => (state = await reply.json())).catch(() => {});
  }

  // Asks until nothing is under way. A new call takes over from the one before.
  async function follow() {
    request?.abort();
    const own = (request = new AbortController());
    let seen = null;
    do {
      try {
        const signal = AbortSignal.any([own.signal, AbortSignal.timeout(SILENCE_MS)]);
        const reply = await post({ seen, adopt: !state && !linked }, signal);
        if (!reply.ok) throw new Error(reply.statusText);
        const first = !state;
        state = await reply.json();
        [seen, lost] = [state.stamp, false];
        if (first && !linked) openTab(state.last);
        if (first && state.last) tab(state.last).awaited = true;
      } catch {
        if (own.signal.aborted) return;
        [seen, lost] = [null, true];
      }
      draw();
      if (lost) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    } while (!own.signal.aborted && (lost || unsettled()));
  }

  function unsettled() {
    return state.busy || Object.keys(state.tabs).some((name) => tab(name).pressed);
  }

  function openTab(name) {
    const buttons = [...document.querySelectorAll("[role=tab]")];
    if (name && !buttons.length) setTimeout(openTab, 100, name);
    buttons.find((button) => button.textContent.trim() === name)?.click();
  }

  function set(element, property, value) {
    if (element[property] !== value) element[property] = value;
  }

  function setHtml(element, html) {
    if (element.drawn !== html) element.innerHTML = element.drawn = html;
  }

  // An event can be lost too, so it is repeated until the state shows that it arrived.
  function send(panel, event, reason) {
    const sent = tab(panel.dataset.tab).sent;
    if (sent[event]?.reason === reason && Date.now() - sent[event].at < 2 * RETRY_MS) return;
    sent[event] = { reason, at: Date.now() };
    panel.send(event, visitor);
    setTimeout(draw, 2 * RETRY_MS + 50);
  }

  function drawJob(panel) {
    const own = tab(panel.dataset.tab);
    const now = state.tabs[panel.dataset.tab];
    if (own.pressed && own.pressed.after !== now.number) own.pressed = null;
    const work = own.pressed ? { title: "Starting", time: "", detail: "", share: null } : now.work;
    const box = panel.querySelector(".work");
    const focused = document.activeElement;
    if (work) {
      set(box.querySelector("b"), "textContent", work.title);
      set(box.querySelector("span"), "textContent", work.time);
      set(box.querySelector("small"), "textContent", work.detail);
      const bar = box.querySelector("progress");
      work.share === null ? bar.removeAttribute("value") : set(bar, "value", work.share);
      const cancel = box.querySelector("button");
      // Until the server has the job, there is no number to cancel.
      set(cancel, "disabled", Boolean(own.pressed));
      cancel.onclick = () => post({ cancel: now.number }).catch(() => {});
    }
    set(box, "hidden", !work);
    const button = document.getElementById(panel.dataset.button);
    if (work ? focused === button : box.contains(focused)) panel.focus();
    if (button) set(button, "disabled", Boolean(work));
    if (now.number) swapWorking(panel.dataset.tab, (own.working = Boolean(now.work)));
    const trouble = work ? lost && LOST : own.working && GONE;
    // A result is of its own model, and goes once the form has another.
    const form = panel.closest("[role=tabpanel]");
    const model = form.querySelector(".outcome") && form.querySelector("input").value.trim();
    const outdated = Boolean(now.result && !own.reopened && model && model !== now.model);
    form.classList.toggle("outdated", outdated);
    const notes = trouble ? `<div class="note">${trouble}</div>` : own.pressed ? "" : now.notes;
    setHtml(panel.querySelector(".notes"), notes ?? "");
    const current = !own.pressed && own.fixed !== now.number;
    setHtml(panel.querySelector(".errors"), (current && now.error) || "");
    if (lost) return;
    if (!own.filled && (now.number || location.search)) panel.send("input", visitor);
    own.filled = true;
    if (now.result !== own.shown) send(panel, "select", now.result);
    if (own.awaited && now.result && now.result === own.shown) {
      own.awaited = false;
      revealResult(panel);
    }
    if (now.pay) send(panel, "submit", state.stamp);
  }

  function drawPlan(form, panel) {
    const own = tab(panel.dataset.tab);
    const planned = form.querySelector(".planned");
    const stale = Number(planned?.dataset.asked ?? 0) !== own.asked;
    form.querySelector(".block.plan")?.setAttribute("aria-busy", stale);
    // One request at a time, unless its answer seems lost.
    const last = own.planning;
    const free = !last || (last.ended && last.asked !== own.asked) || Date.now() > last.overdue;
    if (stale && free && !lost && panel.send) {
      own.planning = { asked: own.asked, overdue: Date.now() + PLAN_MS };
      panel.send("apply", `${own.asked} ${visitor}`);
      setTimeout(draw, PLAN_MS + 50);
    }
    const offered = planned?.dataset.types.split(" ");
    for (const box of offered ? form.querySelectorAll(".types input") : []) {
      set(box.closest("label"), "hidden", !box.checked && !offered.includes(box.name));
    }
  }

  // A message is copied to its control. The original stays, hidden, as Gradio may redraw either.
  function placeProblems(form) {
    const wanted = new Map();
    const again = new Set();
    for (const problem of form.querySelectorAll(".problem:not(.beside)")) {
      const control = document.getElementById(problem.dataset.beside);
      const repeated = wanted.has(problem.textContent);
      if (!repeated) wanted.set(problem.textContent, [problem, control]);
      if (!problem.seen) {
        const fold = document.getElementById(problem.dataset.fold);
        fold?.querySelector(":scope > button:not(.open)")?.click();
        if (!control && !fold) reveal(problem);
        // A job that is refused in its plan's words must not seem to have done nothing.
        if (problem.closest(".errors")) again.add(problem.textContent);
      }
      problem.seen = true;
      set(problem, "hidden", repeated || Boolean(control));
    }
    for (const copy of form.querySelectorAll(".beside")) {
      if (again.has(copy.textContent) || !wanted.delete(copy.textContent)) copy.remove();
    }
    for (const [problem, control] of wanted.values()) {
      if (!control) continue;
      const copy = control.appendChild(problem.cloneNode(true));
      copy.hidden = false;
      copy.classList.add("beside");
      reveal(copy);
    }
  }

  // Scrolls to it once it takes up room, which it does not while its accordion is opening.
  function reveal(element) {
    const watcher = new ResizeObserver(() => {
      if (!element.offsetHeight) return;
      watcher.disconnect();
      element.scrollIntoView({ block: "nearest" });
    });
    watcher.observe(element);
  }

  // On a phone, each row of a wide table becomes a list of named cells.
  function nameCells(table) {
    const names = Array.from(table.querySelectorAll("th"), (cell) => cell.textContent);
    table.classList.add("seen");
    table.classList.toggle("wide", names.length > 5);
    for (const cell of table.querySelectorAll("td")) cell.dataset.name = names[cell.cellIndex];
  }

  // A tab's controls exist only once it has been opened.
  function fill(texts, tries = 50) {
    const boxes = Object.keys(texts).map((id) => document.querySelector(`#${id} :is(input, textarea)`));
    if (!boxes.every((box) => box?.offsetParent)) return tries && setTimeout(fill, 100, texts, tries - 1);
    for (const [number, text] of Object.values(texts).entries()) {
      boxes[number].focus();
      boxes[number].value = text;
      boxes[number].dispatchEvent(new Event("input", { bubbles: true }));
    }
    boxes[0].closest("[role=tabpanel]").querySelector("button.primary").focus();
  }

  async function clicked({ target }) {
    const { open, reopen } = target.dataset ?? {};
    if (open) openTab(open);
    if (target.dataset?.fill) fill(JSON.parse(target.dataset.fill));
    if (reopen) {
      await refresh({ reopen: Number(reopen) });
      Object.assign(tab(open), { awaited: true, reopened: true });
      follow();
    }
    if (target.matches(".to-result")) revealResult(target);
    if (target.matches(".copy-link")) {
      const copied = navigator.clipboard?.writeText(target.parentElement.querySelector("a").href);
      const said = (copied ?? Promise.reject()).then(() => "Copied", () => "Copy it from the link");
      target.textContent = await said;
    }
  }

  function revealResult(inside) {
    const result = inside.closest("[role=tabpanel]").querySelector(".block.result, textarea:disabled");
    if (result) reveal(result);
  }

  function draw() {
    for (const panel of document.querySelectorAll(".job")) {
      const form = panel.closest("[role=tabpanel]");
      if (state && panel.send) drawJob(panel);
      drawPlan(form, panel);
      placeProblems(form);
      form.querySelector(".block.result")?.closest(".column").setAttribute("aria-live", "polite");
    }
    for (const part of document.querySelectorAll(".card pre:not([tabindex])")) part.tabIndex = 0;
    for (const table of document.querySelectorAll(".card table:not(.seen)")) nameCells(table);
    for (const link of document.querySelectorAll(".plan a[href*='?repo_id=']:not(.seen)")) {
      link.classList.add("seen");
      link.parentElement.insertAdjacentHTML("beforeend", COPY);
    }
    // Gradio gives a group of choices no name that a screen reader would say.
    for (const title of document.querySelectorAll("fieldset:not([aria-label]) [data-testid=block-info]")) {
      title.closest("fieldset").setAttribute("aria-label", title.textContent.trim());
    }
    const recent = document.querySelector(".recent");
    if (state && recent) setHtml(recent, state.recent);
  }

  function drawSoon() {
    if (drawing) return;
    drawing = true;
    setTimeout(() => {
      drawing = false;
      draw();
    }, 50);
  }

  // A job's error is about the form as it was, so it goes when that changes.
  function edited({ target }) {
    const name = target.closest("[role=tabpanel]")?.querySelector(".job")?.dataset.tab;
    if (name) tab(name).reopened = false;
    if (name && state && !state.tabs[name].work) tab(name).fixed = state.tabs[name].number;
    drawSoon();
  }

  addEventListener("input", edited);
  addEventListener("click", clicked);
  // These buttons change a value without an input event.
  const SETTERS = ".examples button, .upload button";
  addEventListener("click", (event) => event.target.closest(SETTERS) && edited(event), true);
  addEventListener("bitkiln-panel", drawSoon);
  addEventListener("online", follow);
  addEventListener("focus", follow);
  new MutationObserver(drawSoon).observe(document.documentElement, { childList: true, subtree: true });

  window.bitkiln = {
    press(name) {
      const now = state?.tabs[name];
      if (!now?.work) tab(name).pressed = { after: now?.number ?? 0 };
      // What a plan refused may have been put right elsewhere, such as on the Hub.
      const form = document.querySelector(`.job[data-tab="${name}"]`).closest("[role=tabpanel]");
      if (form.querySelector(".planned .problem")) tab(name).asked += 1;
      draw();
      follow();
      return visitor;
    },
    async pressed(name) {
      const press = tab(name).pressed;
      await refresh({});
      if (tab(name).pressed === press) tab(name).pressed = null;
      follow();
    },
    shown(name, number) {
      tab(name).shown = number;
      // On a phone the result lies below the form. Follow it if the visitor waits, or came for it.
      const panel = document.querySelector(`.job[data-tab="${name}"]`);
      tab(name).awaited ||= Boolean(number) && panel.contains(document.activeElement);
      drawSoon();
    },
    planned(name) {
      tab(name).planning.ended = true;
      drawSoon();
    },
    changed(name, values, again = false) {
      const own = tab(name);
      const form = JSON.stringify(values.map((value) => value || null));
      if (again || form !== own.form) own.asked += 1;
      own.form = form;
      drawSoon();
    },
  };
  follow();
})();
