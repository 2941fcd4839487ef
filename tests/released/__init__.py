"""What releases c7a08e6 and e09f558 wrote and promised. Never regenerate these files."""
