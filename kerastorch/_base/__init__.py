"""What any part may need: nested values, messages, files, random states."""
