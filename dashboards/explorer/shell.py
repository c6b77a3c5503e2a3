"""The frame of every page: navigation, the login, and what each page needs from the detector."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import streamlit as st

from stallwatch.client import DetectorClient
from stallwatch.incident import Incident
from stallwatch.links import RUNBOOK_PAGE
from stallwatch.overview import Overview

from ..connection import Connection
from . import fleet_pages, incident_list, incident_page, live, login, runbook_page


class Source:
    """Set before the server starts."""

    connection: Connection
    needs_login = False
    has_tls = False


@cache
def _client() -> DetectorClient:
    return Source.connection.client()


def show() -> None:
    st.set_page_config("Stallwatch", layout="wide")
    st.html(Path(__file__).with_name("style.css"))
    st.html(f"<script>{Path(__file__).with_name('links.js').read_text()}</script>", unsafe_allow_javascript=True)
    pages = [
        st.Page(_incidents, title="Incidents", default=True),
        st.Page(_jobs, title="Jobs", url_path="jobs"),
        st.Page(_nodes, title="Nodes", url_path="nodes"),
        st.Page(_runbook, title="Runbook", url_path=RUNBOOK_PAGE),
    ]
    page = st.navigation(pages, position="top")
    if not Source.needs_login or login.is_let_in(Source.connection, Source.has_tls):
        page.run()


def _incidents() -> None:
    if prefix := st.query_params.get("incident"):
        fetch = partial(incident_page.fetch, _client(), prefix)
        draw = partial(incident_page.show, Source.connection, prefix)
        live.show(Source.connection.title, _client(), f"incident {prefix}", fetch, draw, is_brief=True)
    else:
        _with_all_incidents(lambda _, incidents: incident_list.show(incidents))


def _jobs() -> None:
    live.show(Source.connection.title, _client(), "nothing", lambda: None, lambda now, _: fleet_pages.show_jobs(now))


def _nodes() -> None:
    _with_all_incidents(partial(fleet_pages.show_nodes, chosen=st.query_params.get("node")))


def _with_all_incidents(draw: Callable[[Overview, list[Incident]], None]) -> None:
    live.show(Source.connection.title, _client(), "incidents", partial(_client().find, ""), draw)


def _runbook() -> None:
    runbook_page.show(st.query_params.get("cause"), Source.connection.settings.links)
