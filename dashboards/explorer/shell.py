"""The frame of every page: navigation, the fleet's condition, and what is shown when the detector is away."""

from collections.abc import Callable
from datetime import datetime
from functools import cache
from pathlib import Path

import streamlit as st

from stallwatch import wording
from stallwatch.client import DetectorClient, DetectorError
from stallwatch.errors import StallwatchError
from stallwatch.links import RUNBOOK_PAGE
from stallwatch.overview import Overview

from ..condition import condition
from ..connection import Connection
from . import fleet_pages, incident_list, incident_page, login, runbook_page
from .markup import Html, banner, bullets, tag

_REFRESH_SECONDS = 5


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
    if incident_id := st.query_params.get("incident"):
        _live(lambda overview: incident_page.show(Source.connection, _client(), incident_id, overview), is_brief=True)
    else:
        _live(lambda overview: incident_list.show(_client().find("")))


def _jobs() -> None:
    _live(fleet_pages.show_jobs)


def _nodes() -> None:
    _live(lambda overview: fleet_pages.show_nodes(overview, _client().find(""), st.query_params.get("node")))


def _runbook() -> None:
    runbook_page.show(st.query_params.get("cause"))


@st.fragment(run_every=_REFRESH_SECONDS)
def _live(page: Callable[[Overview], None], is_brief: bool = False) -> None:
    top = st.empty()
    try:
        overview = _client().overview()
        top.html(_condition(overview, is_brief))
        page(overview)
    except StallwatchError as error:
        is_refused = isinstance(error, DetectorError) and error.status in (401, 403)
        trouble = "refuses this explorer's token" if is_refused else "is away"
        advice = "Jobs may be failing unseen. This page tries again by itself."
        top.html(
            banner(
                "blind",
                f"The detector {trouble}, so nothing is known now.",
                bullets([wording.sentence(str(error)), advice]),
            )
        )


def _condition(overview: Overview, is_brief: bool) -> Html:
    tone, words = condition(overview)
    remarks = [wording.sentence(text) if text.startswith(("no ", "the ")) else text for text in overview.blind_spots]
    more = bullets([*remarks, *overview.notices], most=5)
    since = tag("span", f"{Source.connection.title}, {datetime.now().astimezone():%H:%M:%S %Z}", class_="sw-aside")
    if is_brief and more:
        return banner(tone, tag("details", tag("summary", f"Now: {words}"), more))
    return banner(tone, f"Now: {words}" if is_brief else words, since, more)
