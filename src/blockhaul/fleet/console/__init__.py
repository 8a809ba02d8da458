"""The web console: static files that call the admin API, and the application that serves them."""

from blockhaul.fleet.console.serving import console_app

__all__ = ["console_app"]
