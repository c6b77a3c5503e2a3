// A plain link would load Streamlit anew, which takes longer than drawing the page. It follows the history instead.
window.stallwatchLinks ??= (event) => {
  const link = event.target.closest('a[href^="./"]');
  if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  window.dispatchEvent(new PopStateEvent("popstate"));
  document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
};
document.addEventListener("click", window.stallwatchLinks);
