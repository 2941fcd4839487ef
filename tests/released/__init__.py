"""What release c7a08e6 wrote and promised. The files here are never to be regenerated."""
