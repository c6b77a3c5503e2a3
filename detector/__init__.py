"""Judges the jobs that exporters report, and keeps the incidents. Private."""
