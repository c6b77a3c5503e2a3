"""Tells people: routes incidents through a durable outbox to webhooks. docs/alerting.md explains it."""
