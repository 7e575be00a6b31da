"""What the commands of `./dev` are made of. Uses the standard library alone, since it runs before .venv exists."""
