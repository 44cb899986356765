// Hides the page once its sign-in has ended, and shows it again after a new one.
"use strict";

{
  const notice = document.getElementById("signed-out");

  function show(isSignedOut) {
    notice.hidden = !isSignedOut;
    document.querySelector("main").hidden = isSignedOut;
  }

  async function check() {
    const response = await fetch(notice.dataset.url).catch(() => null);
    if (response?.ok || response?.status === 401) show(!response.ok);
  }

  notice.querySelector("button").addEventListener("click", () => location.reload());
  addEventListener("signed-out", () => show(true));
  addEventListener("focus", check);
  document.addEventListener("visibilitychange", check);
  setInterval(() => document.hidden || check(), 3000);
}
