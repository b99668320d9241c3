"""What `explain` and `profile` say about a program, and how they show it."""
