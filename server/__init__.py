"""The application: command line, HTTP endpoints, access and metrics."""
