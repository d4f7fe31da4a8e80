"""The router, and its Ray Serve application. docs/guides/routing.md is their manual."""
