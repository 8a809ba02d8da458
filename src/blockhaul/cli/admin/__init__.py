"""`blockhaul fleet …`: an action for each route of the hub's admin API."""
