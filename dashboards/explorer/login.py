"""Asks for a token before anything is shown. The browser keeps a random key, and the server keeps no token."""

import json
import secrets
import time

import streamlit as st

from stallwatch import tokens, wording
from stallwatch.errors import StallwatchError

from ..connection import Connection
from .markup import banner, heading, write

_COOKIE = "stallwatch_visit"
_VISIT_SECONDS = 12 * 3600

_visits: dict[bytes, float] = {}  # by the key's digest: until when


def is_let_in(connection: Connection, has_tls: bool) -> bool:
    key = st.session_state.get(_COOKIE) or st.context.cookies.get(_COOKIE, "")
    if _visits.get(tokens.digest(key), 0.0) > time.monotonic():
        if _COOKIE in st.session_state:  # Streamlit cannot set a cookie, and each link starts a new session
            cookie = f"{_COOKIE}={key}; max-age={_VISIT_SECONDS}; path=/; samesite=lax{'; secure' * has_tls}"
            st.html(f"<script>document.cookie = {json.dumps(cookie)}</script>", unsafe_allow_javascript=True)
        return True
    write(heading("Stallwatch", "Reading needs a viewer's or an operator's token."))
    with st.form("login", clear_on_submit=True, width=480):
        st.text_input("Token", key="login-token", type="password")
        st.form_submit_button("Log in", on_click=_log_in, args=(connection,))
    if problem := st.session_state.get("login-problem"):
        write(banner("page", problem))
    return False


def _log_in(connection: Connection) -> None:
    try:
        if not connection.lets_read(st.session_state["login-token"].strip()):
            raise StallwatchError("that token may not read")
    except StallwatchError as error:
        st.session_state["login-problem"] = wording.sentence(str(error))
        return
    now = time.monotonic()
    for ended in [key for key, until in list(_visits.items()) if until < now]:
        _visits.pop(ended, None)
    st.session_state[_COOKIE] = key = secrets.token_urlsafe(24)
    _visits[tokens.digest(key)] = now + _VISIT_SECONDS
