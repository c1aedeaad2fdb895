"""The dashboard: watch, approve and stop every run of this user, in a browser."""
