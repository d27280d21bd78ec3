"""The autotuner, and the tables of tiles that it makes."""
