"""Where buffers live, and which may share memory."""
