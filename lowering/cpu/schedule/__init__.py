"""How native work is cut into chunks and strips for threads."""
