"""The primitives that hold graphs: loops, branches, checkpoints and users' own derivatives."""
