"""The router, and its Ray Serve application. docs/routing.md is their manual."""
