"""One short loop per stage."""
