"""The tables as the newest migration leaves them. A test compares the two."""

import sqlalchemy as sa

REVISION = "0004"

metadata = sa.MetaData()

incidents = sa.Table(
    "incidents",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("job", sa.Text, nullable=False),
    sa.Column("status", sa.String(16), nullable=False, index=True),
    sa.Column("opened_at", sa.DateTime(timezone=True), nullable=False, index=True),
    sa.Column("body", sa.JSON, nullable=False),  # the incident as the API shows it
    sa.Column("launch", sa.Text, nullable=False),  # these two let a restarted detector find the job again
    sa.Column("exporters", sa.JSON, nullable=False),
)

remediation = sa.Table(
    "remediation",
    metadata,
    sa.Column("kind", sa.String(16), primary_key=True),
    sa.Column("id", sa.String(320), primary_key=True),
    sa.Column("revision", sa.BigInteger, nullable=False, index=True),  # the audit entry of its last change
    sa.Column("body", sa.JSON, nullable=False),
)

audit = sa.Table(
    "audit",
    metadata,
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("at", sa.DateTime(timezone=True), nullable=False),
    sa.Column("body", sa.JSON, nullable=False),
)

outbox = sa.Table(
    "outbox",
    metadata,
    sa.Column("route", sa.String(64), primary_key=True),
    sa.Column("incident", sa.String(32), primary_key=True),
    sa.Column("body", sa.JSON, nullable=False),
)

exhibits = sa.Table(
    "exhibits",
    metadata,
    sa.Column("incident", sa.String(32), primary_key=True),
    sa.Column("body", sa.LargeBinary, nullable=False),  # JSON, compressed with zlib
)

evidence = sa.Table(
    "evidence",
    metadata,
    sa.Column("incident", sa.String(32), primary_key=True),
    sa.Column("body", sa.LargeBinary, nullable=False),  # a snapshot as JSON, compressed with zlib
)
