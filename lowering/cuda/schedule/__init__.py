"""The launches and calls that a program becomes, worked out with no device."""
