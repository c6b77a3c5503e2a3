"""Classifies how a rank ended: cleanly, on request, as the victim of a peer, or by a failure of its own."""

import re
import signal

from stallwatch.protocol.batch import ASKED_TO_STOP, GPU_ERROR, LOGGED, ExceptionInfo, ExitInfo
from stallwatch.text import format

from ... import log_signatures, tuning
from ...log_signatures import Signature
from ...state.rank_view import RankView

_STOP_EXCEPTIONS = ("KeyboardInterrupt", "SignalException", "SIGTERMException")
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_MAX_QUOTE = 300


def is_clean(ending: ExitInfo) -> bool:
    return ending.exit_code == 0 and not ending.raised and ending.signal in (None, signal.SIGKILL, *ASKED_TO_STOP)


def stop_signal(ending: ExitInfo) -> int | None:
    """Return the signal that asked the rank to stop, if that is why it ended."""
    if ending.raised and ending.raised.uncaught:
        names = {ending.raised.type, (ending.raised.origin or ending.raised).type}
        if "KeyboardInterrupt" in names:
            return signal.SIGINT
        return signal.SIGTERM if names.intersection(_STOP_EXCEPTIONS) else None
    if ending.exit_code:
        return next((number for number in ASKED_TO_STOP if ending.exit_code == 128 + number), None)
    return ending.signal if ending.signal in ASKED_TO_STOP and not ending.raised else None


def is_victim(view: RankView) -> bool:
    """Return whether the rank ended because a peer did not answer."""
    ending, wait = view.ending, view.frontier.wait
    if ending is None:
        return False
    if ending.raised:
        return is_peer_error(ending.raised.origin or ending.raised)
    if ending.signal == signal.SIGABRT and wait:  # NCCL's watchdog aborts the process
        timeout = view.frontier.groups[wait.operations[0].group].timeout_seconds
        return timeout is not None and wait.age - ending.age >= tuning.WATCHDOG_TIMEOUT_SHARE * timeout
    return view.frontier.failed is not None and not ending.oom_killed


def timed_out(view: RankView) -> bool:
    """Return whether a victim failed by a timeout, so that its peer may well have been alive."""
    raised = view.ending.raised if view.ending else None
    return bool(_TIMEOUT.search((raised.origin or raised).message)) if raised else view.frontier.failed is None


def is_peer_error(raised: ExceptionInfo) -> bool:
    """Return whether the exception says that communication with a peer failed."""
    found = log_signatures.match_exception(raised)
    return found is not None and found.signature.role == "consequence"


def own_exception(raised: ExceptionInfo) -> ExceptionInfo:
    """Return the rank's first exception, where a later one hides it.

    Cleaning up after an exception often fails on the peers, and any call fails after a GPU's error.
    """
    origin = raised.origin
    return origin if origin and (is_peer_error(raised) or origin.type == GPU_ERROR) else raised


def signature_of(raised: ExceptionInfo) -> Signature | None:
    """Return the signature that explains an exception: that of a first cause anywhere in its chain, or else its own."""
    origin, own = (link and log_signatures.match_exception(link) for link in (raised.origin, raised))
    is_victim = origin and origin.signature.role == "consequence"
    causes = (found for found in (origin, None if is_victim else own) if found and found.signature.role == "cause")
    found = next(causes, None) or (origin if is_victim else log_signatures.match_exception(own_exception(raised)))
    return found.signature if found else None


def own_signature(raised: ExceptionInfo) -> Signature | None:
    """Return the exception's signature if that says what went wrong in the rank itself."""
    known = signature_of(raised)
    return known if known and known.role in ("cause", "symptom") else None


def cause_of_exception(raised: ExceptionInfo) -> str:
    known = own_signature(raised)
    return known.cause if known else "exception"


def explain_exception(raised: ExceptionInfo) -> tuple[str, str]:
    """Return the cause, and what the rank did, in words that follow its name."""
    known, name = own_signature(raised), own_exception(raised).type
    if known and known.says and known.blames == "writer":
        return known.cause, known.says
    return cause_of_exception(raised), "logged an error" if name == LOGGED else f"raised {name}"


def quote(raised: ExceptionInfo) -> str:
    """Return an exception on one line. A long message loses its middle, since the reason is often at its end."""
    message, half = raised.message, _MAX_QUOTE // 2
    message = message if len(message) <= _MAX_QUOTE else f"{message[:half]} ... {message[-half:]}"
    return message if raised.type == LOGGED else f"{raised.type}: {message}".rstrip(": ")


def explain(ending: ExitInfo) -> tuple[str, str]:
    """Return the cause of a rank's end, and what the rank did, in words that follow its name."""
    if ending.raised:
        return explain_exception(ending.raised)
    if ending.oom_killed:
        return "out_of_memory", "was killed for lack of memory"
    if is_clean(ending):
        return "exited_early", "exited early"
    if ending.signal:
        return "process_died", f"was killed by {format.signal_name(ending.signal)}"
    if ending.exit_code:
        return "process_died", f"exited with status {ending.exit_code}"
    return "process_died", "died"
