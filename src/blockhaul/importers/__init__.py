"""Reading the repositories of other backup tools."""
