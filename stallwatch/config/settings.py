"""Settings: flags, then `STALLWATCH_*` variables, then stallwatch.toml."""

import difflib
import os
import signal
import socket
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, TypeAdapter, ValidationError
from pydantic import field_validator as validates
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError
from pydantic_settings import PydanticBaseSettingsSource as Source

from stallwatch import ring
from stallwatch.config.bus_address import addresses_of
from stallwatch.config.config_file import CONFIG_VARIABLE, ConfigFile, config_path, decode_text, has_config_file
from stallwatch.config.routes import Route, is_web_address
from stallwatch.config.tables import Limits, Override, Remediation, Retention, Table, parse_list
from stallwatch.config.thresholds import Thresholds
from stallwatch.errors import StallwatchError
from stallwatch.incident import CAUSES
from stallwatch.text.links import Links

DEFAULT_PARTITION = "default"


Mode = Literal["dry-run", "approve", "auto"]
BackendName = Literal["local", "slurm", "kubernetes", "command"]
PrincipalName = Annotated[str, Field(pattern=r"^(node|job|viewer|operator):.")]
OnHang = Literal["wait", "stop", "restart"]


class Settings(BaseSettings):
    """All settings. Use `load_settings` to get them. The fields' docstrings are the text of docs/settings.md."""

    model_config = SettingsConfigDict(
        env_prefix="STALLWATCH_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
        frozen=True,
    )

    state_dir: Path | None = None
    """The directory for Stallwatch's own files: the database `stallwatch.db`, `operator.token`, incidents that could
    not be saved yet, and what exporters remember of the kernel log. Default: `stallwatch` in `$XDG_STATE_HOME`, or in
    `~/.local/state`."""
    database: SecretStr | None = None
    """A `postgresql://` or `sqlite:///` URL, to use instead of the database in the state directory."""
    partition: str = Field(default=DEFAULT_PARTITION, pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")
    """The name of the part of the fleet that this detector and its standbys monitor. Several partitions can share one
    PostgreSQL database."""
    detector: str | None = None
    """The URL of the detector to report to or read from. If it has standbys, list all their URLs with commas between
    them."""
    bus: SecretStr | None = None
    """The NATS server through which several detectors share a fleet, as `nats://HOST:PORT` or, with TLS and a login,
    `tls://USER:PASSWORD@HOST:PORT`. List those of a NATS cluster with commas between them. An exporter then reports
    there, and not to `detector`. `stallwatch run` never uses it."""
    token: SecretStr | None = None
    """The access token to send to the detector. On a detector it is the root token, from which all others are made;
    without it, that is the content of `operator.token`."""
    token_file: Path | None = None
    """A file that holds `token`. Clients pick up a change without a restart."""
    revoked_tokens: Annotated[list[PrincipalName], NoDecode] = []
    """Tokens that a detector refuses, by role and name: `operator:kim`, `node:n7`. A change in the settings file needs
    no restart."""
    exporter_account: Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$")] | None = None
    """The Kubernetes service account of the exporters, as `NAMESPACE/NAME`. With it, a detector accepts the tokens that
    Kubernetes gives to pods."""
    allow_anonymous: bool = False
    """Let anyone who can reach a detector or an explorer read and report without a token."""
    tls_cert: Path | None = None
    """A PEM certificate chain, with which a detector or an explorer serves HTTPS."""
    tls_key: Path | None = None
    """The private key of `tls_cert`."""
    tls_ca: Path | None = None
    """A PEM file with the certificate authority that signed the certificates of the detector and the bus. Default:
    the public authorities."""
    node: str = Field(default_factory=socket.gethostname, min_length=1, max_length=128)
    """This node's name. Default: Slurm's name for it, or the host name."""
    on_hang: OnHang = "wait"
    """What `stallwatch run` does with its job once a hang is severe enough to page."""
    max_restarts: int = Field(default=3, ge=0)
    """The most times that `--on-hang restart` restarts the job."""
    checkpoint_signal: int | None = None
    """The signal on which your script saves a checkpoint and exits, such as `USR1`. `stallwatch run` sends it before an
    eviction."""
    mode: Mode = "dry-run"
    """What happens when a node should be evicted (taken out of service): `dry-run` only records it, `approve` waits for
    a person, and `auto` goes ahead."""
    backend: BackendName = "local"
    """What carries out evictions: Stallwatch's own launcher, a scheduler, or your program."""
    detector_listen: str = "127.0.0.1:8747"
    """The address that `stallwatch detector` listens on."""
    exporter_listen: str | None = None
    """The address on which an exporter serves `/metrics`. Default: `127.0.0.1:8748`; under `run`, a free port that it
    prints."""
    explorer_listen: str | None = None
    """The address that `stallwatch explorer` listens on. Default: `127.0.0.1:8749`; for the demo, a free loopback
    port."""
    explorer_url: str = "http://127.0.0.1:8749"
    """The URL at which people reach the explorer. Notifications, dashboards and alerts link to it."""
    runbook_url: str | None = None
    """The URL of your own runbook, for notifications and the explorer to link to. `{cause}` in it is replaced by the
    incident's cause."""
    webhook: SecretStr | None = None
    """A URL that is notified of every page and ticket."""
    webhook_secret: SecretStr | None = None
    """The key that signs notifications to `webhook`, and to webhook routes that have no secret of their own."""
    routes: dict[Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")], Route] = {}
    gpu_hour_price: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """The price of one GPU-hour. Set it on the detector to see what incidents cost in money."""
    ring_dir: Path = Path(ring.DEFAULT_DIRECTORY)
    """The directory of the record buffers, which ranks write and the exporter reads. Ranks take it only from the
    environment variable."""
    pod_logs: Path = Path("/var/log/pods")
    """The kubelet's log directory. A node's exporter learns each pod's namespace and name from the folders in it."""
    sysfs: Path = Path("/sys")
    """Where sysfs is mounted."""
    kmsg: Path = Path("/dev/kmsg")
    """Where to read the kernel log: the device, or a growing file of kernel lines with any prefix."""
    excluded_adapters: Annotated[list[str], NoDecode] = []
    """RDMA adapters to skip, as shell patterns: `mlx5_bond_*`. Use it for firmware-managed ports, since reading one
    floods the kernel log."""
    nvml_deadline_seconds: float = Field(default=10.0, ge=1, allow_inf_nan=False)
    """How long reading one GPU may take before the driver is reported as `driver_hung`. The driver's start-up gets
    three times as long. A healthy driver can block for seconds while a job creates its CUDA contexts."""
    probe_peers: bool = True
    """Whether an exporter may test that the other nodes of a stalled job can still be reached."""
    thresholds: Thresholds = Thresholds()
    remediation: Remediation = Remediation()
    limits: Limits = Limits()
    retention: Retention = Retention()
    causes: dict[str, Override] = {}
    xids: dict[int, Override] = {}

    @validates("causes")
    @classmethod
    def _are_causes(cls, causes: dict[str, Override]) -> dict[str, Override]:
        if unknown := sorted(causes.keys() - set(CAUSES)):
            raise ValueError(f"{unknown[0]!r} is not a cause; choose from {', '.join(CAUSES)}")
        return causes

    @validates("checkpoint_signal", mode="before")
    @classmethod
    def _is_signal(cls, value: object) -> int | None:
        name = str(value).upper().removeprefix("SIG")
        found = next((item for item in signal.Signals if name in (item.name[3:], str(item.value))), None)
        if value is not None and found in (None, signal.SIGKILL, signal.SIGSTOP):
            raise ValueError("give a signal that a process can handle, such as TERM or USR1")
        return found and found.value

    @validates("excluded_adapters", "revoked_tokens", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return parse_list(value)

    @validates("detector", "explorer_url")
    @classmethod
    def _is_url(cls, url: str | None) -> str | None:
        if url is not None and not all(is_web_address(part.strip()) for part in url.split(",")):
            raise ValueError("give a URL such as http://127.0.0.1:8747")
        return url

    @validates("bus")
    @classmethod
    def _is_bus(cls, urls: SecretStr | None) -> SecretStr | None:
        if urls is not None:
            addresses_of(urls.get_secret_value())
        return urls

    @validates("runbook_url")
    @classmethod
    def _is_page(cls, url: str | None) -> str | None:
        if url is not None and not is_web_address(url):
            raise ValueError("give a URL such as https://example.org/runbook#{cause}")
        return url

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: Source,
        env_settings: Source,
        dotenv_settings: Source,
        file_secret_settings: Source,
    ) -> tuple[Source, ...]:
        return init_settings, env_settings, ConfigFile(settings_cls, config_path() if has_config_file() else None)

    def checked_routes(self) -> dict[str, Route]:
        """Return all routes by name, including that of `webhook`. Raises StallwatchError if one is unusable."""
        if self.webhook and "webhook" in self.routes:
            raise StallwatchError("the route name `webhook` is that of --webhook; give the table another")
        routes = ({"webhook": Route(url=self.webhook)} if self.webhook else {}) | self.routes
        for name, route in routes.items():
            if route.type == "webhook" and route.secret is None:
                routes[name] = route.model_copy(update={"secret": self.webhook_secret})
            if problem := routes[name].problem():
                raise StallwatchError(f"route {name}: {problem}")
        return routes

    def read_token(self) -> str | None:
        """Return the token from `token` or `token_file`, or None. Raises StallwatchError, which never quotes it."""
        try:
            if self.token or not self.token_file:
                token = self.token.get_secret_value().strip() if self.token else None
            else:
                token = decode_text(Path(os.path.expanduser(self.token_file)).read_bytes()).strip()
        except (OSError, UnicodeError) as error:
            problem = error.strerror if isinstance(error, OSError) else "it is not text"
            raise StallwatchError(f"cannot read the token in {self.token_file}: {problem}") from None
        if token is not None and not (token and token.isprintable()):
            where = "STALLWATCH_TOKEN" if self.token else self.token_file
            raise StallwatchError(f"{where} must hold one token on one line")
        return token

    def with_token(self, token: str | None) -> "Settings":
        """Return a copy that uses this token, or none."""
        return self.model_copy(update={"token": SecretStr(token) if token else None, "token_file": None})

    def on_state_directory(self) -> "Settings":
        """Return a copy that uses the state directory's database. `--state-dir` outranks a configured database."""
        return self.model_copy(update={"database": None, "partition": DEFAULT_PARTITION})

    @property
    def links(self) -> Links:
        return Links(self.explorer_url, self.runbook_url)

    @property
    def state_directory(self) -> Path:
        """The state directory. Raises StallwatchError if it needs a home and the user has none, as in a container."""
        default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "stallwatch")
        try:
            return (self.state_dir or default).expanduser().absolute()
        except RuntimeError:
            raise StallwatchError("this user has no home directory: set STALLWATCH_STATE_DIR") from None

    @property
    def state_directory_if_any(self) -> Path | None:
        """The state directory, or None if this user has none."""
        try:
            return self.state_directory
        except StallwatchError:
            return None


TABLES: dict[str, type[Table]] = {
    "routes": Route,
    "thresholds": Thresholds,
    "remediation": Remediation,
    "causes": Override,
    "xids": Override,
    "limits": Limits,
    "retention": Retention,
}
"""The settings that are tables, with the keys that each takes."""


def load_settings(**flags: Any) -> Settings:
    """Return the settings, with `flags` on top. A flag that is None was not given. Raises StallwatchError."""
    if os.environ.get(CONFIG_VARIABLE) and not has_config_file():
        raise StallwatchError(f"{CONFIG_VARIABLE}: {config_path()} is not a file")
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problems = "; ".join(_problem(item["loc"], item["type"], item["msg"]) for item in error.errors())
        raise StallwatchError(f"bad setting in a flag, a STALLWATCH_ variable or {config_path()}: {problems}") from None
    except (OSError, SettingsError) as error:
        raise StallwatchError(f"cannot read the settings: {error}") from error
    if "node" not in settings.model_fields_set and (slurm_node := os.environ.get("SLURMD_NODENAME")):
        return settings.model_copy(update={"node": slurm_node})
    return settings


def revoked_in_file(path: Path) -> list[str]:
    """Return `revoked_tokens` from a settings file. Raises StallwatchError.

    It validates nothing else, so that a mistake in another setting cannot keep a token valid.
    """
    try:
        return TypeAdapter(list[PrincipalName]).validate_python(
            parse_list(ConfigFile(Settings, path)().get("revoked_tokens", []))
        )
    except ValueError:
        raise StallwatchError(f'{path}: `revoked_tokens` must be a list such as ["operator:kim"]') from None


def _problem(place: tuple[int | str, ...], kind: str, message: str) -> str:
    """Return one validation error as text, with the closest valid name for a misspelled setting."""
    if kind == "extra_forbidden":
        table = TABLES.get(str(place[0]), Settings) if len(place) > 1 else Settings
        near = difflib.get_close_matches(str(place[-1]), table.model_fields, n=1)
        message = "there is no such setting" + "".join(f" (is it `{name}`?)" for name in near)
    return f"{'.'.join(map(str, place))}: {message.removeprefix('Value error, ')}"
