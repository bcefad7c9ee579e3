"""Checks that damaged files, much data and sudden kills do no harm. See docs/development.md."""
