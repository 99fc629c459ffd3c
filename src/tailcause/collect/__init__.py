"""Each source yields tables, and says what it could not see."""
