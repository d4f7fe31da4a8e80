"""What happened to each request, and why. It needs no engine, so a router can use it too."""
