"""Compiled code that is kept on disk, and source that the user saves or edits."""
