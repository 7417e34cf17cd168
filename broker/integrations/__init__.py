"""Work that is asked for elsewhere. `hooks` takes signed events in, and each other module acts on one kind."""
