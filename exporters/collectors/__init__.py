"""One file per source. Each collector runs on its own thread, so one that blocks holds up no other."""
