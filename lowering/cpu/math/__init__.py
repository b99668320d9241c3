"""Vector routines behind `arithmetic.apply`. Each lane's result depends on that lane's operands alone."""
