"""`stallwatch explorer`"""

import contextlib
import os
import threading
import time
import webbrowser
from pathlib import Path

import httpx

from stallwatch import wording
from stallwatch.extras import require_streamlit
from stallwatch.settings import load_settings
from stallwatch.sockets import is_loopback, listen_on, url_of
from stallwatch.supervision import OPENS_VARIABLE
from stallwatch.terminal import say

from ..connection import connect

_DEFAULT_LISTEN = "127.0.0.1:8749"
_OPTIONS = {
    "browser.gatherUsageStats": False,
    "server.headless": True,
    "server.fileWatcherType": "none",
    "server.baseUrlPath": "",
    "global.developmentMode": False,
    "runner.magicEnabled": False,
    "client.toolbarMode": "minimal",
    "client.showErrorLinks": False,
    "logger.level": "warning",
    "logger.hideWelcomeMessage": True,
    "theme.light.primaryColor": "#2f6fde",
    "theme.dark.primaryColor": "#2f7fe8",
}


def explorer(*, listen: str | None = None, state_dir: Path | None = None, detector: str | None = None) -> None:
    """Serve the incident explorer to a browser, until Ctrl-C.

    Parameters
    ----------
    listen
        HOST:PORT of the page. Default: 127.0.0.1:8749.
    state_dir
        Show this state directory. Default: ~/.local/state/stallwatch.
    detector
        Show the detector at this URL.
    """
    require_streamlit()
    settings = load_settings(explorer_listen=listen, state_dir=state_dir, detector=detector)
    with listen_on(settings.explorer_listen or _DEFAULT_LISTEN) as trial:  # Streamlit binds by itself
        url, (host, port) = url_of(trial), trial.getsockname()[:2]
    with contextlib.suppress(KeyboardInterrupt), connect(settings, state_dir, detector) as connection:
        from streamlit import net_util
        from streamlit.web import bootstrap

        from . import shell

        shell.Source.connection = connection
        # To judge a foreign origin, Streamlit would ask a public service for this machine's address.
        vars(net_util).update(get_external_ip=lambda: None, get_internal_ip=lambda: None)
        if not is_loopback(host):
            say("warning: anyone who can reach this address can read the incidents")
        threading.Thread(target=_announce, args=(url, connection.title), name="announce", daemon=True).start()
        options = {**_OPTIONS, "server.address": host, "server.port": port, "browser.serverAddress": host}
        bootstrap.load_config_options(options)
        bootstrap.run(str(Path(__file__).with_name("script") / "app.py"), False, [], options)


def _announce(url: str, title: str) -> None:
    while not _is_up(url):
        time.sleep(0.1)
    opens = os.environ.get(OPENS_VARIABLE)
    link = wording.explorer_link(url, opens) if opens and opens != "none" else url
    say(f"explorer of {title} at {link}")
    # With no display, Python would start a browser in this terminal.
    if opens and any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")):
        webbrowser.open(link)


def _is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/_stcore/health", trust_env=False).is_success
    except httpx.HTTPError:
        return False
