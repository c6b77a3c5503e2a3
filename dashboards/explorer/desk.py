"""Approve, dismiss and release. The explorer's own token is never used for them."""

import streamlit as st

from stallwatch import wording
from stallwatch.audit import Command, Verb
from stallwatch.errors import StallwatchError
from stallwatch.incident import Incident
from stallwatch.overview import Overview

from ..connection import Connection
from .markup import bullets, heading, tag, write


def show(connection: Connection, incident: Incident, overview: Overview, token_hint: str) -> None:
    write(heading("Act", f"This needs an operator's token. {token_hint}"))
    out = [row.node for row in overview.nodes if row.state == "evicted" and row.node in incident.nodes]
    awaits_approval = any("stallwatch approve" in step for step in incident.next_steps)
    with st.form("desk", enter_to_submit=False):
        columns = st.columns([2, 2, 3])
        columns[0].text_input("Your name", key="actor", max_chars=80)
        columns[1].text_input("Operator's token", key="token", type="password")
        columns[2].text_input("Reason", key="reason", max_chars=500, placeholder="for the audit log; needed to dismiss")
        choices: dict[Verb, tuple[list[str], str]] = {
            "approve": ([incident.id] if awaits_approval else [], "Let the proposed action go ahead."),
            "dismiss": ([] if incident.is_dismissed else [incident.id], "Withdraw a wrong verdict, with its action."),
            "release": (out, "Put the evicted node back in service."),
        }
        with st.container(horizontal=True):
            for verb, (subjects, meaning) in choices.items():
                label, arguments = verb.capitalize(), (connection, incident.id, verb, subjects)
                st.form_submit_button(label, help=meaning, disabled=not subjects, on_click=_act, args=arguments)
    if answer := st.session_state.get(f"answer-{incident.id}"):
        tone, first, lines = answer
        write(tag("div", tag("b", first), bullets(lines), class_=f"sw-banner sw-{tone}", role="alert"))


def _act(connection: Connection, incident_id: str, verb: Verb, subjects: list[str]) -> None:
    actor, token, reason = (st.session_state[key].strip() for key in ("actor", "token", "reason"))
    try:
        role = connection.role_of(token)
        if role == "root" and not actor:  # an operator's token has a name in it
            raise StallwatchError("give your name, for the audit log")
        if role not in ("operator", "root"):
            raise StallwatchError("that is not an operator's token")
        commands = (Command(verb, f"{actor} (explorer)", subject, reason) for subject in subjects)
        lines = [line for command in commands for line in connection.client(token).command(command).entries]
        st.session_state[f"answer-{incident_id}"] = ("info", "Recorded. The timeline shows what follows.", lines)
    except StallwatchError as error:
        st.session_state[f"answer-{incident_id}"] = ("page", "Not done.", [wording.sentence(str(error))])
