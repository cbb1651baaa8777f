"""AppWorld: tasks across nine simulated apps, solved by writing Python."""
