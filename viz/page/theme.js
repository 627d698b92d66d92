// Light or dark, as the system has it until the button is pressed.
function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  document.getElementById("theme").textContent = dark ? "Light" : "Dark";
}

const systemTheme = matchMedia("(prefers-color-scheme: dark)");
setTheme(systemTheme.matches);
systemTheme.addEventListener("change", () => setTheme(systemTheme.matches));
document.getElementById("theme").addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));
