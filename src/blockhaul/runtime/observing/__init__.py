"""The meters: Prometheus metrics, their textfile, and the timeline."""
