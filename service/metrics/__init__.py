"""The Prometheus metrics: every series, defined once, and their collection at each scrape."""
