"""Operations that are built from primitives. Their inputs are promoted and broadcast already."""
