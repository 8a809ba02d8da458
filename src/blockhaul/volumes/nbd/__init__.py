"""An NBD client, and any NBD server as a source or a target."""
